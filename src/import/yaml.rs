//! Reads a YAML file, or a JSON one, into values that know their lines.

use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned, UserMessageFormatter};

use crate::error::{Error, Result};
use crate::files::read_text;

/// LLaMA-Factory's own `dataset_info.json`, with over a hundred data sets, has 18 kB.
const MAX_BYTES: u64 = 1 << 20;
/// These bound what aliases may expand to.
const MAX_NODES: usize = 50_000;
const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 16;

pub enum Node {
    Scalar(Value),
    List(Vec<Child>),
    Map(Vec<Child>),
}

/// An entry of a map, or an item of a list, whose name is its index.
pub struct Child {
    pub name: String,
    pub line: u64,
    pub node: Node,
}

impl Node {
    pub fn to_value(&self) -> Value {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::List(items) => items.iter().map(|item| item.node.to_value()).collect(),
            Self::Map(entries) => {
                entries.iter().map(|entry| (entry.name.clone(), entry.node.to_value())).collect()
            }
        }
    }
}

/// The entries at the top of the file.
pub fn read(path: &Path) -> Result<Vec<Child>> {
    let metadata = path.metadata().map_err(|cause| Error::unreadable(path, cause))?;
    if metadata.len() > MAX_BYTES {
        let cause = format!("{} has {} bytes, and the limit is {MAX_BYTES}", path.display(), metadata.len());
        return Err(Error::input(cause, "check that this is the trainer's config, and not its data"));
    }
    let options = serde_saphyr::options! {
        // The lines around a fault may hold a token.
        with_snippet: false,
        // `y` and `n` are text in Python. A key that takes a truth value reads `yes` and `no` itself.
        strict_booleans: true,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        reject_unsupported_tags: true,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_NODES },
        budget: serde_saphyr::budget! {
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            max_depth: MAX_DEPTH,
        },
    };
    match serde_saphyr::from_str_with_options(&read_text(path)?, options) {
        Ok(Node::Map(entries)) => Ok(entries),
        Ok(_) => {
            let cause = format!("{} has no keys", path.display());
            Err(Error::input(cause, "give a file with lines such as `learning_rate: 2e-4`"))
        }
        Err(error) => {
            let cause = error.render_with_formatter(&UserMessageFormatter);
            Err(Error::input(cause, "fix the file there").at(path.display()))
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("text, a number, a list or a map")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        Ok(Node::Scalar(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element::<Spanned<Node>>()? {
            items.push(Child {
                name: items.len().to_string(),
                line: item.referenced.line(),
                node: item.value,
            });
        }
        Ok(Node::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, node)) = map.next_entry::<Spanned<String>, Node>()? {
            entries.push(Child { name: key.value, line: key.defined.line(), node });
        }
        // As in Python, a key that is given twice has its later value.
        let mut seen = std::collections::HashSet::new();
        entries.reverse();
        entries.retain(|entry| seen.insert(entry.name.clone()));
        entries.reverse();
        Ok(Node::Map(entries))
    }
}
