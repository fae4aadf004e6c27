"""From a study's question to its answer: who won, by how much, and how surely.

`question` says who is compared where, `scoreboard` gathers what each search delivered, and
`contest` sets them against each other. `seed_noise`, `row_noise` and `decision` work on arrays.
"""
