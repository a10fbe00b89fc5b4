"""The reader of rankscope's own dumps. docs/dump-format.md describes the bytes."""
