//! Tells the user's program whether Redis accepted the outcomes that it reported.
//!
//! An outcome is refused if it arrives too late, for example after the worker has lost its lease.
//! The tracker exists only for programs that use a `Consumer` or listen for events, so other
//! workers pay nothing for it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use offramp_store::ClaimId;
use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use super::FetchedClaim;
use crate::message::Message;

/// Some messages of one claim, named by their positions in it.
type ClaimPositions = (Arc<FetchedClaim>, Vec<usize>);

#[derive(Default)]
pub(crate) struct AckTracker(Mutex<PendingAcks>);

#[derive(Default)]
struct PendingAcks {
    /// The outcomes that the next reply from Redis will accept or refuse.
    unanswered: Vec<ClaimPositions>,
    /// One sender for each caller that awaits a confirmation. Dropping it signals a refusal.
    waiting: HashMap<(ClaimId, usize), oneshot::Sender<()>>,
    refused: Option<mpsc::Sender<Vec<Message>>>,
}

impl AckTracker {
    /// Subscribes to the messages whose outcomes are refused. If the receiver falls behind, it
    /// misses some, because the claim loop must never wait for it.
    pub fn refusals(&self) -> mpsc::Receiver<Vec<Message>> {
        let (sender, receiver) = mpsc::channel(16_384);
        self.lock().refused = Some(sender);
        receiver
    }

    /// Asks for a signal on `accepted` when Redis accepts the message's outcome. Call this before
    /// the outcome is passed to the claim loop, or the reply could be missed.
    pub fn await_confirmation(&self, message: &Message, accepted: oneshot::Sender<()>) {
        self.lock().waiting.insert((message.fetched.claim.id, message.position), accepted);
    }

    /// Refuses an outcome that never reached the claim loop.
    pub fn refuse(&self, message: &Message) {
        self.track(&message.fetched, vec![message.position], false);
    }

    /// Tracks outcomes that were added to the next report. If the worker had already lost their
    /// claim, they are refused at once.
    pub(super) fn track(
        &self,
        fetched: &Arc<FetchedClaim>,
        positions: Vec<usize>,
        is_claim_held: bool,
    ) {
        let (mut state, reported) = (self.lock(), (fetched.clone(), positions));
        if is_claim_held { state.unanswered.push(reported) } else { state.resolve(reported, false) }
    }

    /// Applies a reply from Redis to all the outcomes that were waiting for one.
    pub(super) fn resolve_all(&self, accepted: bool) {
        let mut state = self.lock();
        for reported in std::mem::take(&mut state.unanswered) {
            state.resolve(reported, accepted);
        }
    }

    /// Refuses every pending outcome. The worker has stopped, so no reply will come.
    pub fn refuse_all(&self) {
        *self.lock() = PendingAcks::default();
    }

    fn lock(&self) -> MutexGuard<'_, PendingAcks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PendingAcks {
    fn resolve(&mut self, (fetched, positions): ClaimPositions, accepted: bool) {
        for &position in &positions {
            if self.waiting.is_empty() {
                break;
            }
            if let Some(waiter) = self.waiting.remove(&(fetched.claim.id, position))
                && accepted
            {
                let _ = waiter.send(());
            }
        }
        if let Some(refused) = self.refused.as_ref().filter(|_| !accepted) {
            let message = |position| fetched.message(position);
            if refused.try_send(positions.into_iter().map(message).collect()).is_err() {
                warn!("the listener for events is too slow, and misses refused acknowledgements");
            }
        }
    }
}
