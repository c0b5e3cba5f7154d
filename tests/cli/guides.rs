//! The guides in `docs/guides/` work as they are written, and the manual's links lead somewhere.

#[cfg(unix)]
mod commands;
mod links;
mod markdown;
#[cfg(unix)]
mod reader;
