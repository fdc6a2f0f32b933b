"""One file per family of optimizers: its rule, its `scale_by_*` part and its constructors."""
