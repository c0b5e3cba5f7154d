//! TensorBoard's event files: the messages that we use, with its field numbers, and their framing.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub struct Event {
    #[prost(double, tag = 1)]
    pub wall_time: f64,
    #[prost(int64, tag = 2)]
    pub step: i64,
    #[prost(string, optional, tag = 3)]
    pub file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    pub summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    pub session_log: Option<SessionLog>,
}

#[derive(Message)]
pub struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

impl SessionLog {
    /// Readers drop what they have of this event's step and of later ones.
    pub const START: Self = Self { status: 1 };
}

#[derive(Message)]
pub struct Summary {
    #[prost(message, repeated, tag = 1)]
    pub values: Vec<Value>,
}

#[derive(Message)]
pub struct Value {
    #[prost(string, tag = 1)]
    pub tag: String,
    #[prost(float, optional, tag = 2)]
    pub scalar: Option<f32>,
    #[prost(message, optional, tag = 8)]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = 9)]
    metadata: Option<Metadata>,
}

/// With no shape, it has one element.
#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = 1)]
    dtype: i32,
    #[prost(string, repeated, tag = 8)]
    strings: Vec<String>,
}

const STRING_DTYPE: i32 = 7;

#[derive(Message)]
struct Metadata {
    #[prost(message, optional, tag = 1)]
    plugin: Option<Plugin>,
}

#[derive(Message)]
struct Plugin {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(bytes, tag = 2)]
    content: Vec<u8>,
}

#[derive(Message)]
struct HparamsContent {
    #[prost(message, optional, tag = 3)]
    session_start: Option<SessionStart>,
}

#[derive(Message)]
struct SessionStart {
    #[prost(btree_map = "string, message", tag = 1)]
    hparams: BTreeMap<String, Hparam>,
}

/// `google.protobuf.Value`: one field is set.
#[derive(PartialEq, Message)]
pub struct Hparam {
    #[prost(double, optional, tag = 2)]
    pub number: Option<f64>,
    #[prost(string, optional, tag = 3)]
    pub text: Option<String>,
    #[prost(bool, optional, tag = 4)]
    pub flag: Option<bool>,
}

impl Value {
    pub fn number(tag: &str, number: f64) -> Self {
        Self { tag: tag.to_owned(), scalar: Some(number as f32), ..Self::default() }
    }

    pub fn text(tag: &str, markdown: String) -> Self {
        let tensor = Some(Tensor { dtype: STRING_DTYPE, strings: vec![markdown] });
        Self { tensor, ..Self::of_plugin(tag, "text", Vec::new()) }
    }

    pub fn hparams(hparams: BTreeMap<String, Hparam>) -> Self {
        let content = HparamsContent { session_start: Some(SessionStart { hparams }) };
        Self::of_plugin("_hparams_/session_start_info", "hparams", content.encode_to_vec())
    }

    fn of_plugin(tag: &str, name: &str, content: Vec<u8>) -> Self {
        let metadata = Some(Metadata { plugin: Some(Plugin { name: name.to_owned(), content }) });
        Self { tag: tag.to_owned(), metadata, ..Self::default() }
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// A TFRecord: the length and the message, each followed by its checksum.
pub fn record(event: &Event) -> Vec<u8> {
    let message = event.encode_to_vec();
    let length = (message.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &message, &checksum(&message)].concat()
}

/// A file's events, up to where it is cut short or damaged.
pub fn events(mut file: &[u8]) -> impl Iterator<Item = Event> {
    std::iter::from_fn(move || {
        let (length, rest) = file.split_first_chunk()?;
        let (message, rest) =
            rest.get(4..)?.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        file = rest.strip_prefix(&checksum(message))?;
        Event::decode(message).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_has_the_bytes_that_tensorboard_writes_and_a_torn_one_is_passed_over() {
        let summary = Some(Summary { values: vec![Value::number("a", 0.25)] });
        let bytes = record(&Event { wall_time: 1.5, step: 3, summary, ..Event::default() });
        // From `RecordWriter` of tensorboard 2.22.
        let want = "1700000000000000e7cef81e09000000000000f83f10032a0a0a080a0161150000803e2e69947b";
        assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), want);
        for kept in 0..=bytes.len() {
            let whole = if kept == bytes.len() { 2 } else { 1 };
            assert_eq!(events(&[&bytes, &bytes[..kept]].concat()).count(), whole);
        }
    }
}
