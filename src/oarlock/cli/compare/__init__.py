"""`oarlock compare`: read the records of runs, and show them as a table and a page. It imports no torch."""
