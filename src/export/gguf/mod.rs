//! GGUF, the format of llama.cpp and Ollama: a merged model, or an adapter alone.

mod adapter;
mod container;
mod dialect;
mod encoding;
mod keys;
mod model;
mod modelfile;
mod precision;
mod prompts;
mod splitting;
mod template;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use self::adapter::export;
pub use self::model::{merge, read_back};
pub use self::precision::Precision;
