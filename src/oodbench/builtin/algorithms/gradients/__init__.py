"""Methods that work on the gradients of environments or rows."""

NAMES = {
    "andmask": "masks:ANDMask",
    "sandmask": "masks:SANDMask",
    "iga": "iga:IGA",
    "fishr": "fishr:Fishr",
    "fish": "meta:Fish",
    "mldg": "meta:MLDG",
    "trm": "trm:TRM",
    "rsc": "rsc:RSC",
}
