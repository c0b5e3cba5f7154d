//! A base that is a classifier already.
