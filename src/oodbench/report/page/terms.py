"""What the words in a table mean, to stand beneath it."""

import re

from oodbench.report.tables import Table

TERMS = {
    "OOD": "Out of distribution: the score on the held-out domain, which training never saw.",
    "ID": "In distribution: the score on unseen rows of the domains that were trained on.",
    "test domain": "The domain that was held out of training.",
    "variant": "The point of a grid of settings.",
    "gap": "One contender's OOD score minus the other's.",
    "outcome": '"better" or "worse" if the gap is surely not 0, "equivalent" if it is surely '
    'within the margin, and otherwise "undecided".',
    "seeds": "How often the whole search was repeated, with other splits, weights and batches.",
    "trials": "Trainings in one search, each with other settings.",
    "updates": "Optimizer steps in one search.",
    "gradients": "Backward passes in one search. Some methods take several a step.",
    "step": "The update after which the selected checkpoint was taken, counted from 0.",
    "regret": "What selecting without the test domain lost.",
    "p (Holm)": "The p-value, corrected for the number of comparisons.",
    "slope": "Of the line of OOD against ID score.",
}


def terms_in(table: Table) -> dict[str, str]:
    headings = [table.title, *(str(c) for frame in table.shown.values() for c in frame.columns)]
    text = "\n".join([*headings, *table.shown])
    found = (t for t in TERMS if re.search(rf"(?<![A-Za-z]){re.escape(t)}(?![A-Za-z])", text))
    return {term: TERMS[term] for term in found}
