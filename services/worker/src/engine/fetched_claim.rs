//! A claim with its payloads.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use offramp_core::RunEntry;
use offramp_protocol::{IdPrefix, Record};
use offramp_runtime::CancellationToken;
use offramp_store::Claim;
use tokio::time::Instant;

pub(crate) struct FetchedClaim {
    pub claim: Claim,
    pub group: Arc<str>,
    /// Made when a handler first asks for an id.
    pub id_prefix: OnceLock<IdPrefix>,
    /// What was read from Redis, and for each ticket, which of that holds it and where.
    pub spans: Vec<Bytes>,
    pub places: Vec<(u32, u32)>,
    pub chain_index: ChainIndex,
    /// Whether any of its messages is traced.
    pub sampled: bool,
    /// When its first message may start, and under a rate limit the time between starts.
    pub start: Instant,
    pub interval: Duration,
    /// Cancelled when the claim is no longer this worker's.
    pub void: CancellationToken,
}

/// Counted once, so that a long chain costs no more for each message than a short one.
pub(crate) struct ChainIndex {
    /// For each ticket the number of its chain, and for each chain where it ends.
    chains: Vec<u32>,
    ends: Vec<u32>,
    mean_bytes: usize,
}

impl ChainIndex {
    pub fn of(entries: &[RunEntry]) -> Self {
        let (mut chains, mut ends) =
            (Vec::with_capacity(entries.len()), Vec::with_capacity(entries.len()));
        for chain in entries.chunk_by(|_, next| next.follows) {
            chains.resize(chains.len() + chain.len(), ends.len() as u32);
            ends.push(chains.len() as u32);
        }
        let bytes: usize = entries.iter().map(|entry| entry.bytes as usize).sum();
        Self { chains, ends, mean_bytes: bytes / entries.len().max(1) }
    }
}

impl FetchedClaim {
    /// `None` if the ticket's batch was not in Redis.
    #[inline]
    pub fn record(&self, position: usize) -> Option<Record<'_>> {
        let (span, start) = self.places[position];
        let size = self.claim.run.entries[position].bytes as usize;
        Record::read(self.spans[span as usize].get(start as usize..)?.get(..size)?).ok()
    }

    /// Where the chain that this ticket is in ends.
    #[inline]
    pub fn chain_end(&self, position: usize) -> usize {
        self.chain_index.ends[self.chain_index.chains[position] as usize] as usize
    }

    /// How many chains these tickets are of, and about how many bytes they have.
    #[inline]
    pub fn measure(&self, entries: Range<usize>) -> (usize, usize) {
        let ChainIndex { chains, mean_bytes, .. } = &self.chain_index;
        ((chains[entries.end - 1] - chains[entries.start]) as usize + 1, entries.len() * mean_bytes)
    }

    #[inline]
    pub fn has_follower(&self, position: usize) -> bool {
        self.claim.run.entries.get(position + 1).is_some_and(|next| next.follows)
    }

    pub fn start_of(&self, position: usize) -> Instant {
        self.start + self.interval * position as u32
    }
}
