//! The guides' commands.
