//! Reading the payloads of claims, in few and large ranges.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;
use offramp_core::PayloadId;
use offramp_store::{Claim, Error, PayloadRange, Store};

/// Reading this many bytes too much costs about as much as one more command.
const GAP: u32 = 2048;
/// A batch that is wanted in this many separate ranges is read whole, and kept: under key order
/// the next claims will want the rest.
const SCATTERED: usize = 12;
const KEPT_BYTES: usize = 48 << 20;

/// For one claim: the bytes that hold its payloads, and where each ticket's is.
pub(super) type Fetched = (Vec<Bytes>, Vec<(u32, u32)>);

#[derive(Default)]
pub(super) struct Fetcher {
    /// An edition of a batch never changes.
    kept: HashMap<PayloadId, Bytes>,
    /// Oldest first.
    order: VecDeque<PayloadId>,
    kept_bytes: usize,
}

impl Fetcher {
    pub async fn fetch(&mut self, store: &Store, claims: &[Claim]) -> Result<Vec<Fetched>, Error> {
        let mut spans = Vec::new();
        let mut found: HashMap<PayloadId, Vec<(u32, Bytes)>> = HashMap::default();
        for (payload, ranges) in wanted(claims) {
            match self.kept.get(&payload) {
                Some(whole) => drop(found.insert(payload, vec![(0, whole.clone())])),
                None if ranges.len() >= SCATTERED => {
                    spans.push(PayloadRange { payload, range: PayloadRange::WHOLE })
                }
                None => {
                    spans.extend(ranges.into_iter().map(|range| PayloadRange { payload, range }))
                }
            }
        }
        for (span, bytes) in spans.iter().zip(store.read(&spans).await?) {
            if span.range == PayloadRange::WHOLE && !bytes.is_empty() {
                self.keep(span.payload, bytes.clone());
            }
            found.entry(span.payload).or_default().push((span.range.start, bytes));
        }
        Ok(claims.iter().map(|claim| place(claim, &found)).collect())
    }

    pub fn forget(&mut self) {
        *self = Self::default();
    }

    fn keep(&mut self, payload: PayloadId, whole: Bytes) {
        self.kept_bytes += whole.len();
        self.kept.insert(payload, whole);
        self.order.push_back(payload);
        while self.kept_bytes > KEPT_BYTES {
            let oldest = self.order.pop_front().and_then(|oldest| self.kept.remove(&oldest));
            self.kept_bytes -= oldest.map_or(0, |bytes| bytes.len());
        }
    }
}

/// For each batch, sorted ranges that cover its claimed payloads.
fn wanted(claims: &[Claim]) -> HashMap<PayloadId, Vec<Range<u32>>> {
    let mut wanted: HashMap<PayloadId, Vec<Range<u32>>> = HashMap::default();
    for run in claims.iter().map(|claim| &claim.run) {
        let mut ranges = vec![Vec::<Range<u32>>::new(); run.header.payloads.len()];
        for entry in &run.entries {
            let ranges = &mut ranges[usize::from(entry.payload)];
            match ranges.last_mut() {
                Some(last) if last.end == entry.start => last.end += entry.bytes,
                _ => ranges.push(entry.start..entry.start + entry.bytes),
            }
        }
        for (payload, ranges) in
            run.header.payloads.iter().zip(ranges).filter(|(_, ranges)| !ranges.is_empty())
        {
            wanted.entry(*payload).or_default().extend(ranges);
        }
    }
    for ranges in wanted.values_mut() {
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let is_near = next.start <= kept.end.saturating_add(GAP);
            if is_near {
                kept.end = kept.end.max(next.end);
            }
            is_near
        });
    }
    wanted
}

fn place(claim: &Claim, found: &HashMap<PayloadId, Vec<(u32, Bytes)>>) -> Fetched {
    let mut spans = Vec::new();
    let mut of_payload = |payload| {
        let (first, read) = (spans.len(), found.get(payload).map_or(&[][..], Vec::as_slice));
        spans.extend(read.iter().map(|(_, bytes)| bytes.clone()));
        (first, read)
    };
    let payloads: Vec<_> = claim.run.header.payloads.iter().map(&mut of_payload).collect();
    let places = claim.run.entries.iter().map(|entry| {
        let (first, read) = payloads[usize::from(entry.payload)];
        let within = read.partition_point(|(start, _)| *start <= entry.start) - 1;
        ((first + within) as u32, entry.start - read[within].0)
    });
    (spans, places.collect())
}
