//! The text that the committer puts in the metadata of a Kafka commit: `offramp:`, followed by the
//! stored value in base64. A committer stops at a newer version, which keeps an old one from
//! opening the queue again after a loss of Redis.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use offramp_core::{CommitMetadata, Offset, PauseHistory, UnfinishedOffsets};

use crate::layout::struct_layout;
use crate::stored::stored_as_postcard;
use crate::{Error, Stored};

/// A broker takes 4,096 characters by default; some refuse exactly that many.
pub const METADATA_LIMIT: usize = 4000;

const PREFIX: &str = "offramp:";

stored_as_postcard!(CommitMetadata, "commit's metadata", version 2, from 1 crate::format_1::metadata, if is_sound);
struct_layout!(CommitMetadata as CommitMetadataV2 {
    queue: String,
    unfinished: UnfinishedOffsets,
    awaits_offsets: bool,
    pauses: PauseHistory,
    checkpoint: Option<Offset>,
});

fn is_sound(metadata: &CommitMetadata) -> bool {
    metadata.unfinished.is_sound()
}

pub fn encode_metadata(metadata: &CommitMetadata) -> String {
    format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(metadata.encode()))
}

/// `None` for metadata that something else wrote.
pub fn decode_metadata(metadata: &[u8]) -> Result<Option<CommitMetadata>, Error> {
    let Some(text) = metadata.strip_prefix(PREFIX.as_bytes()) else { return Ok(None) };
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text);
    let bytes = bytes.map_err(|_| Error::Damaged { what: "commit's metadata" })?;
    CommitMetadata::decode(&bytes).map(Some)
}

/// The changes that commits are to hold. Those of tenants go into every partition's commit, so they
/// are left to the checkpoint if they would take more than half of its `limit`.
pub fn pauses_for_commits(pauses: &PauseHistory, limit: usize) -> PauseHistory {
    let (tenants, others) = pauses.split_off_tenants();
    let characters = base64::encoded_len(tenants.encode().len(), false);
    if characters.is_some_and(|count| count <= limit / 2) { pauses.clone() } else { others }
}

/// Shortens metadata to `limit` characters, whichever checkpoint it comes to name. It forgets
/// finished work from some offset upwards, and as a last resort the pauses.
pub fn fit_metadata(metadata: &mut CommitMetadata, limit: usize) {
    let named = metadata.checkpoint.replace(Offset::MAX);
    while encode_metadata(metadata).len() > limit {
        match metadata.unfinished.range_count() {
            count @ 2.. => metadata.unfinished.offsets.join_highest(count - count.div_ceil(8)),
            _ if metadata.pauses.changes.is_empty() => break,
            _ => metadata.pauses = PauseHistory::default(),
        }
    }
    metadata.checkpoint = named;
}
