//! An adapter knows its base.
