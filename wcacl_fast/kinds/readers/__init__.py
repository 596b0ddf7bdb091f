"""From a source's rows to examples: a reader for each kind of task."""
