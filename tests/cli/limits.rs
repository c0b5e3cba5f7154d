//! Input past a stated limit is refused, and input below it costs what its size does.
