//! The Hub's Xet storage, as far as an upload needs it. The formats are those of the crate `xet-core-structures`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::mock::{json_answer, sha256};
use crate::server::{Answer, Hub, Request, bare};

/// The Hub hands this out for the storage, which must never see the user's own token.
pub const STORAGE_TOKEN: &str = "a_token_for_the_storage";
/// A shard is made of records of this size, each of which starts with a hash of 32 bytes.
const RECORD: usize = 48;
const HAS_VERIFICATION: usize = 1 << 31;
const HAS_METADATA: usize = 1 << 30;

#[derive(Default)]
pub struct Stored {
    /// The chunks of each xorb, by its hash.
    xorbs: HashMap<String, Vec<Vec<u8>>>,
    /// The files that the shards describe, by their SHA-256.
    pub files: HashMap<String, Vec<u8>>,
    pub is_refusing: bool,
}

pub fn start() -> (Hub, Arc<Mutex<Stored>>) {
    let stored = Arc::<Mutex<Stored>>::default();
    let shared = stored.clone();
    (Hub::start(move |request| shared.lock().unwrap().answer(request)), stored)
}

fn little_endian(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte))
}

/// Xet writes a hash as four numbers of 64 bits.
fn hash_text(hash: &[u8]) -> String {
    hash.chunks(8).map(|word| format!("{:016x}", little_endian(word))).collect()
}

impl Stored {
    fn answer(&mut self, request: &Request) -> Answer {
        let has_token = request.headers.iter().any(|line| line.ends_with(STORAGE_TOKEN));
        if self.is_refusing || !has_token {
            return bare("403 No");
        }
        if request.path.starts_with("/v1/xorbs/") {
            self.xorbs.insert(request.name().to_owned(), chunks_of(&request.body));
            return json_answer(json!({ "was_inserted": true }));
        }
        if request.path == "/v1/shards" {
            self.read_shard(&request.body);
            return json_answer(json!({ "result": 1 }));
        }
        bare("404 No")
    }

    /// After its header, a shard lists each file as ranges of xorbs' chunks.
    fn read_shard(&mut self, shard: &[u8]) {
        let mut records = shard.chunks(RECORD).skip(1);
        while let Some(header) = records.next().filter(|record| record[..32] != [0xff; 32]) {
            let flags = little_endian(&header[32..36]);
            let ranges = little_endian(&header[36..40]);
            let mut contents = Vec::new();
            for range in records.by_ref().take(ranges) {
                let chunks = &self.xorbs[&hash_text(&range[..32])];
                contents
                    .extend(chunks[little_endian(&range[40..44])..little_endian(&range[44..48])].concat());
            }
            let verifications = if flags & HAS_VERIFICATION != 0 { ranges } else { 0 };
            records.by_ref().take(verifications + usize::from(flags & HAS_METADATA != 0)).for_each(drop);
            self.files.insert(sha256(&contents), contents);
        }
    }
}

/// Each chunk has a header of 8 bytes: a version, its stored length, its compression, and its own length.
fn chunks_of(mut xorb: &[u8]) -> Vec<Vec<u8>> {
    let mut chunks = Vec::new();
    while !xorb.is_empty() && !xorb.starts_with(b"XETBLOB") {
        assert_eq!(xorb[4], 0, "the tests turn compression off");
        let (chunk, rest) = xorb[8..].split_at(little_endian(&xorb[1..4]));
        chunks.push(chunk.to_vec());
        xorb = rest;
    }
    chunks
}
