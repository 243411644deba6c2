"""`--check` of a formula: `reference/` judges each piece, and these put the findings together."""
