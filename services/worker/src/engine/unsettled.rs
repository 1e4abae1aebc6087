//! Calls that the worker has given up on, but that a server may still carry out.
//!
//! The prioritizer keeps the next message of their keys back, until it hears that the call has
//! ended or `settle` has passed.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use offramp_config::Queue;
use offramp_core::{CalledMessage, Order, Timestamp, Token, UnsettledCall, key_hash};
use offramp_store::{Session, new_token};
use tokio::time::{Instant, sleep, timeout};

use super::local_queue::LocalQueue;
use crate::message::Message;

/// Gives for each message of a call whether it is done; or `None` if the connection is lost.
pub(crate) type LateAnswer = BoxFuture<'static, Option<Vec<bool>>>;

#[derive(Default)]
pub(super) struct OpenCalls(Mutex<State>);

#[derive(Default)]
struct State {
    /// For each message, since when its call's end has been unknown.
    open: HashMap<Token, (CalledMessage, Instant)>,
    /// What the link has yet to report.
    opened: Vec<Token>,
    settled: Vec<(Token, bool)>,
}

/// Has the keys of these messages wait for the answer. If none is ordered, it hangs up instead.
pub(super) fn watch(
    local: &Arc<LocalQueue>,
    queue: &Queue,
    messages: &[Message],
    answer: LateAnswer,
) {
    let called = |(n, message): (usize, &Message)| {
        let (run, record) = (&message.fetched.claim.run, message.record());
        let is_ordered =
            run.header.ordered && (record.key.is_some() || queue.order == Order::Partition);
        let called = CalledMessage {
            message: run.message(&run.entries[message.position]),
            partition: message.source().clone(),
            offset: record.position(),
            key: key_hash(record.key),
        };
        is_ordered.then(|| (n, new_token(), called))
    };
    let calls = Vec::from_iter(messages.iter().enumerate().filter_map(called));
    if calls.is_empty() {
        return;
    }
    local.unsettled.open(&calls);
    let (local, settle, void) = (local.clone(), queue.settle, messages[0].fetched.void.clone());
    tokio::spawn(async move {
        match timeout(settle, answer).await {
            Ok(Some(done)) => {
                // Redis may have lost the outcomes of the key's earlier messages with the claim.
                // They then run again, so this one must too.
                let settled =
                    calls.iter().map(|(n, id, _)| (*id, done[*n] && !void.is_cancelled()));
                local.unsettled.lock().settled.extend(settled);
            }
            Ok(None) => {
                local.unsettled.open(&calls);
                local.news.notify_one();
                sleep(settle).await;
            }
            // The prioritizer has counted the same time.
            Err(_) => {}
        }
        let open = &mut local.unsettled.lock().open;
        calls.iter().for_each(|(_, id, _)| drop(open.remove(id)));
        local.news.notify_one();
    });
}

impl OpenCalls {
    /// Moves the news into the session's next report, and says whether there was any.
    pub fn report_to(&self, session: &mut Session, now: impl Fn() -> Timestamp) -> bool {
        let State { open, opened, settled } = &mut *self.lock();
        let has_news = !(opened.is_empty() && settled.is_empty());
        for id in opened.drain(..) {
            let Some((of, since)) = open.get(&id) else { continue };
            let since = Timestamp(now().0.saturating_sub(since.elapsed().as_millis() as u64));
            session.note_unsettled(UnsettledCall { id, since, of: Some(of.clone()) });
        }
        settled.drain(..).for_each(|(id, done)| session.note_settled(id, done));
        has_news
    }

    /// Reports every open call again, and no success, for a Redis that has refused the session.
    pub fn report_again(&self) {
        let State { open, opened, settled } = &mut *self.lock();
        settled.iter_mut().for_each(|(_, done)| *done = false);
        *opened = open.keys().copied().collect();
    }

    fn open(&self, calls: &[(usize, Token, CalledMessage)]) {
        let mut state = self.lock();
        for (_, id, called) in calls {
            state.open.insert(*id, (called.clone(), Instant::now()));
            state.opened.push(*id);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
