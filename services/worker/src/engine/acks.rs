//! Tells a program whether Redis accepted its outcomes. Only a program that asks pays for this.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use offramp_store::ClaimId;
use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use super::FetchedClaim;
use crate::message::Message;

/// Positions in one claim.
type Noted = (Arc<FetchedClaim>, Vec<usize>);

#[derive(Default)]
pub(crate) struct Acks(Mutex<State>);

#[derive(Default)]
struct State {
    /// What the next answer of Redis decides.
    unanswered: Vec<Noted>,
    /// Dropping a sender says that the outcome was refused.
    waiting: HashMap<(ClaimId, usize), oneshot::Sender<()>>,
    refused: Option<mpsc::Sender<Vec<Message>>>,
}

impl Acks {
    /// The messages whose outcomes are refused. The link never waits for their reader.
    pub fn refusals(&self) -> mpsc::Receiver<Vec<Message>> {
        let (sender, receiver) = mpsc::channel(16_384);
        self.lock().refused = Some(sender);
        receiver
    }

    /// Must come before the message's outcome is handed in.
    pub fn expect(&self, message: &Message, accepted: oneshot::Sender<()>) {
        self.lock().waiting.insert((message.fetched.claim.id, message.position), accepted);
    }

    /// For an outcome that never reached the link.
    pub fn refuse(&self, message: &Message) {
        self.note(&message.fetched, vec![message.position], false);
    }

    /// Outcomes went into the next report, unless their claim was lost before.
    pub(super) fn note(&self, fetched: &Arc<FetchedClaim>, positions: Vec<usize>, is_ours: bool) {
        let (mut state, noted) = (self.lock(), (fetched.clone(), positions));
        if is_ours { state.unanswered.push(noted) } else { state.decide(noted, false) }
    }

    pub(super) fn answer(&self, accepted: bool) {
        let mut state = self.lock();
        for noted in std::mem::take(&mut state.unanswered) {
            state.decide(noted, accepted);
        }
    }

    /// Refuses whatever still waits, since no answer will come.
    pub fn end(&self) {
        *self.lock() = State::default();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn decide(&mut self, (fetched, positions): Noted, accepted: bool) {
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
            let message = |position| Message { fetched: fetched.clone(), position, span: None };
            if refused.try_send(positions.into_iter().map(message).collect()).is_err() {
                warn!("the listener for events is too slow, and misses refused acknowledgements");
            }
        }
    }
}
