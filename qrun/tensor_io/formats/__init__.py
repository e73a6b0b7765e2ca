"""One module for each tensor file format."""

TEXT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " "}
