"""`qrun repair`: rewrite a quantized model so that it is accurate and still quantized.

A candidate is a list of `Edit`s of the input model. `proposals` derives edits from the diagnosis of
`compare`, `rewriter` applies them, and `search` keeps those that lower the measured error.
"""
