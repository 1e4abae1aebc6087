//! A model of the lanes, and of how `lanes.lua` cuts claims out of them.
//!
//! A run is a list of messages that is published for workers to claim. A lane holds one priority's
//! runs in order. A chain is the unfinished messages of one key, which must run in order.

use std::ops::{Range, RangeInclusive};

use offramp_core::{Lane, LaneFronts, Order, Priority, Recall, Run};

/// A run, and the `order` setting that it was published under.
pub type Published = (Run, Order);

#[derive(Clone, Debug, Default)]
pub struct Lanes {
    /// In claiming order, each with the number that breaks ties.
    runs: Vec<(Published, u64)>,
}

/// How much a call claims: at least both counts, if the lanes have that much.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub chains: usize,
    pub messages: usize,
    /// The worker is quiet enough for a message that must run alone.
    pub takes_suspect: bool,
    /// Claims only the one chain that lies this far, from 0 to 1, along the lanes.
    pub probe: Option<f64>,
}

impl Lanes {
    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().map(|((run, _), _)| run)
    }

    pub(crate) fn add(&mut self, published: Published, unique: u64) {
        self.runs.push((published, unique));
        self.runs.sort_by_key(|((run, _), unique)| (run.header.lane, run.header.order(), *unique));
    }

    pub(crate) fn recall(&mut self, recall: Recall) -> Vec<Run> {
        let is_meant = |((run, _), _): &mut (Published, u64)| {
            run.header.lane == Lane::Work(recall.priority) && recall.covers(run.header.position)
        };
        self.runs.extract_if(.., is_meant).map(|((run, _), _)| run).collect()
    }

    pub(crate) fn fronts(&self) -> LaneFronts {
        std::array::from_fn(|number| {
            let lane = Lane::Work(Priority(number as u8));
            self.runs().find(|run| run.header.lane == lane).map(|run| run.header.order())
        })
    }

    /// The places of the runs in these lanes.
    fn within(&self, open: &RangeInclusive<Lane>) -> Vec<usize> {
        let places = self.runs().enumerate().filter(|(_, run)| open.contains(&run.header.lane));
        places.map(|(place, _)| place).collect()
    }

    /// The place of the run to claim next.
    pub(crate) fn next(
        &self,
        open: &RangeInclusive<Lane>,
        interleave_to: Option<u64>,
    ) -> Option<usize> {
        let position = |&place: &usize| interleave_to.map(|_| self.run(place).header.position);
        self.within(open)
            .into_iter()
            .min_by_key(position)
            .filter(|place| position(place) <= interleave_to)
    }

    /// Claims, and takes what it has claimed off the demand.
    pub(crate) fn claim(
        &mut self,
        open: &RangeInclusive<Lane>,
        interleave_to: Option<u64>,
        demand: &mut Demand,
    ) -> Vec<Published> {
        let mut claims = Vec::new();
        while demand.chains + demand.messages > 0 {
            if let Some(fraction) = demand.probe {
                claims.extend(self.claim_probe(&self.within(open), fraction));
                demand.chains = demand.chains.saturating_sub(claims.len());
                break;
            }
            let Some(place) = self.next(open, interleave_to) else { break };
            let is_suspect = self.run(place).header.alone;
            if is_suspect && !(claims.is_empty() && demand.takes_suspect) {
                break;
            }
            let mut count = 0;
            for chain in self.run(place).entries.chunk_by(|_, next| next.follows) {
                if demand.chains + demand.messages > 0 {
                    count += chain.len();
                    demand.chains = demand.chains.saturating_sub(1);
                    demand.messages = demand.messages.saturating_sub(chain.len());
                }
            }
            claims.push(self.cut(place, 0..count));
            if is_suspect {
                break;
            }
        }
        claims
    }

    fn claim_probe(&mut self, places: &[usize], fraction: f64) -> Option<Published> {
        let along = fraction * places.len() as f64;
        let rank = (along as usize).min(places.len().checked_sub(1)?);
        let entries = &self.run(places[rank]).entries;
        let hit = (((along - rank as f64) * entries.len() as f64) as usize).min(entries.len() - 1);
        let first = entries[..=hit].iter().rposition(|entry| !entry.follows)?;
        let followers = entries[first + 1..].iter().take_while(|entry| entry.follows).count();
        Some(self.cut(places[rank], first..first + 1 + followers))
    }

    fn run(&self, place: usize) -> &Run {
        &self.runs[place].0.0
    }

    fn cut(&mut self, place: usize, entries: Range<usize>) -> Published {
        let (run, order) = &mut self.runs[place].0;
        let claim =
            Run { header: run.header.clone(), entries: run.entries.drain(entries).collect() };
        let order = *order;
        self.runs.retain(|((run, _), _)| !run.entries.is_empty());
        (claim, order)
    }
}
