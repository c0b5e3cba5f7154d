//! Trains and compares many adapters.
