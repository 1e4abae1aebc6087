//! An HTTP handler inside the test, which records every call.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::{Call, Gate, Record, Reply, free_port, sandbox, wait};

type Behaviour = Arc<dyn Fn(&Call) -> Reply + Send + Sync>;

/// Answers 200 until it is told otherwise.
pub struct Handler {
    port: u16,
    shared: Arc<Shared>,
    server: Mutex<Option<Runtime>>,
}

/// The same handler, for a caller inside the test.
#[derive(Clone)]
pub struct DirectHandler(Arc<Shared>);

struct Shared {
    behaviour: Mutex<Behaviour>,
    calls: Mutex<Vec<Call>>,
}

impl Default for Handler {
    fn default() -> Self {
        let behaviour: Behaviour = Arc::new(|_| Reply::ok());
        let shared = Shared { behaviour: Mutex::new(behaviour), calls: Mutex::default() };
        let handler =
            Self { port: free_port(), shared: Arc::new(shared), server: Mutex::default() };
        handler.start();
        handler
    }
}

impl Handler {
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/", self.port)
    }

    pub fn direct(&self) -> DirectHandler {
        DirectHandler(self.shared.clone())
    }

    /// Decides the answer to every later call. The closure must not block: see [`Reply::held_by`].
    pub fn reply(&self, behaviour: impl Fn(&Call) -> Reply + Send + Sync + 'static) {
        *self.shared.behaviour.lock().unwrap() = Arc::new(behaviour);
    }

    /// Keeps the chosen calls open until the returned gate opens, and answers 200 to all.
    pub fn hold(&self, chosen: impl Fn(&Call) -> bool + Send + Sync + 'static) -> Gate {
        let gate = Gate::default();
        let held = Reply::ok().held_by(&gate);
        self.reply(move |call| if chosen(call) { held.clone() } else { Reply::ok() });
        gate
    }

    /// Closes the port and every connection.
    pub fn stop(&self) {
        self.server.lock().unwrap().take();
    }

    pub fn start(&self) {
        let runtime = wait::background_runtime();
        let listener = sandbox::listen(self.port);
        let app = Router::new().fallback(answer).with_state(self.shared.clone());
        runtime.spawn(async {
            let listener = TcpListener::from_std(listener)?.tap_io(|stream| {
                // It fails only on a connection that is already closed.
                let _ = stream.set_nodelay(true);
            });
            axum::serve(listener, app).await
        });
        *self.server.lock().unwrap() = Some(runtime);
    }

    /// Every call so far, in the order of their starts.
    pub fn calls(&self) -> Vec<Call> {
        self.shared.calls.lock().unwrap().clone()
    }

    pub fn calls_of(&self, number: u64) -> Vec<Call> {
        let calls = self.shared.calls.lock().unwrap();
        calls.iter().filter(|call| call.number() == number).cloned().collect()
    }

    /// How many calls have started. Unlike [`count`](Self::count), it looks at none of them.
    pub fn started(&self) -> usize {
        self.shared.calls.lock().unwrap().len()
    }

    pub fn count(&self, chosen: impl Fn(&Call) -> bool) -> usize {
        self.shared.calls.lock().unwrap().iter().filter(|call| chosen(call)).count()
    }

    /// The message of each call, in the order of their starts.
    pub fn numbers(&self) -> Vec<u64> {
        self.shared.calls.lock().unwrap().iter().map(Call::number).collect()
    }

    /// Checks that exactly these messages were called, each one once.
    #[track_caller]
    pub fn assert_each_once(&self, expected: impl IntoIterator<Item = u64>) {
        assert_same("calls", self.numbers(), expected);
    }

    /// Checks that exactly these messages succeeded, each one once; other calls may have failed.
    #[track_caller]
    pub fn assert_each_succeeded_once(&self, expected: impl IntoIterator<Item = u64>) {
        assert_same("successes", self.successes(), expected);
    }

    /// Checks that exactly these messages succeeded, and returns how many successes were repeats.
    #[track_caller]
    pub fn assert_none_lost(&self, expected: impl IntoIterator<Item = u64>) -> usize {
        let mut successes = self.successes();
        let all = successes.len();
        successes.sort_unstable();
        successes.dedup();
        let repeats = all - successes.len();
        assert_same("successes", successes, expected);
        repeats
    }

    /// Checks that a server which stored each value as it answered now has each key's last record.
    #[track_caller]
    pub fn assert_last_values(&self, records: &[Record]) {
        let mut calls = self.calls();
        calls.retain(Call::succeeded);
        calls.sort_by_key(|call| call.ended);
        let value =
            |call: &Call| call.header("offramp-tombstone").is_none().then(|| call.body.to_vec());
        let stored = BTreeMap::from_iter(calls.iter().map(|call| (call.key(), value(call))));
        let last = BTreeMap::from_iter(records.iter().map(|of| (&of.key, &of.value)));
        let stale = last.iter().filter(|(key, value)| stored.get(**key) != Some(value)).count();
        assert_eq!(stale, 0, "keys with a wrong value, of {}", last.len());
    }

    /// Checks that messages of one key first ran in order, each after the success of the last.
    #[track_caller]
    pub fn assert_key_order(&self) {
        self.assert_order_within(|call| Some((call.key()?, call.topic().to_owned())));
    }

    #[track_caller]
    pub fn assert_partition_order(&self) {
        self.assert_order_within(|call| Some(call.topic().to_owned()));
    }

    #[track_caller]
    fn assert_order_within<K: Ord + Debug>(&self, chain_of: impl Fn(&Call) -> Option<K>) {
        // For each chain, its furthest offset and when that first succeeded.
        let mut heads: BTreeMap<_, (i64, Option<Instant>)> = BTreeMap::new();
        let mut seen = std::collections::BTreeSet::new();
        for call in self.calls() {
            let Some(chain) = chain_of(&call) else { continue };
            let (offset, success) = (call.offset(), call.ended.filter(|_| call.succeeded()));
            let is_first = seen.insert((call.topic().to_owned(), call.partition(), offset));
            let name = format!("{chain:?} in partition {}", call.partition());
            let head = heads.entry((chain, call.partition())).or_insert((offset, success));
            if offset == head.0 {
                head.1 = head.1.or(success);
            } else if is_first {
                assert!(offset > head.0, "{name}: offset {offset} first ran after {}", head.0);
                let is_in_turn = head.1.is_some_and(|success| success <= call.started);
                assert!(is_in_turn, "{name}: offset {offset} ran before {} succeeded", head.0);
                *head = (offset, success);
            }
        }
        assert!(!heads.is_empty(), "no call belongs to a chain");
    }

    fn successes(&self) -> Vec<u64> {
        let calls = self.shared.calls.lock().unwrap();
        calls.iter().filter(|call| call.succeeded()).map(Call::number).collect()
    }

    /// One line for the report of a failed test.
    pub(crate) fn summary(&self) -> String {
        let calls = self.shared.calls.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let describe = |call: &Call| format!("{:.12}→{:?}", call.text().trim_end(), call.status);
        let last: Vec<_> = calls[calls.len().saturating_sub(12)..].iter().map(describe).collect();
        let open = calls.iter().filter(|call| call.is_open()).count();
        let succeeded = calls.iter().filter(|call| call.succeeded()).count();
        format!("{} calls, {succeeded} succeeded, {open} open; last: {last:?}", calls.len())
    }
}

impl DirectHandler {
    /// Records the call, and returns when its reply is due.
    pub async fn call(&self, call: Call) -> Reply {
        let behaviour = self.0.behaviour.lock().unwrap().clone();
        let mut open = OpenCall::record(&self.0, call.clone());
        let reply = behaviour(&call);
        if let Some(gate) = &reply.gate {
            gate.pass().await;
        }
        if !reply.delay.is_zero() {
            tokio::time::sleep(reply.delay).await;
        }
        open.status = Some(reply.status);
        reply
    }
}

#[track_caller]
fn assert_same(what: &str, actual: Vec<u64>, expected: impl IntoIterator<Item = u64>) {
    let mut balance = BTreeMap::<u64, i64>::new();
    actual.into_iter().for_each(|number| *balance.entry(number).or_default() += 1);
    expected.into_iter().for_each(|number| *balance.entry(number).or_default() -= 1);
    let with_sign = |sign: i64| -> Vec<u64> {
        balance.iter().filter(|(_, count)| count.signum() == sign).map(|(&n, _)| n).collect()
    };
    let (missing, surplus) = (with_sign(-1), with_sign(1));
    assert!(
        missing.is_empty() && surplus.is_empty(),
        "{what}: {} messages are missing, from {:?}; {} are repeated or unexpected, from {:?}",
        missing.len(),
        &missing[..missing.len().min(20)],
        surplus.len(),
        &surplus[..surplus.len().min(20)],
    );
}

async fn answer(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
        // The caller died while it was sending, so no message arrived.
        return Response::builder().status(400).body(Body::empty()).unwrap();
    };
    let call = Call {
        method: head.method,
        path: head.uri.path().to_owned(),
        query: head.uri.query().map(str::to_owned),
        headers: head.headers,
        body,
        started: Instant::now(),
        time: SystemTime::now(),
        ended: None,
        status: None,
    };
    let reply = DirectHandler(shared).call(call).await;
    let mut response = Response::builder().status(reply.status);
    for (name, value) in reply.headers {
        response = response.header(name, value);
    }
    response.body(reply.body.into()).unwrap()
}

/// Records the end of a call, also when the server drops it because the caller hung up.
struct OpenCall<'a> {
    shared: &'a Shared,
    index: usize,
    status: Option<u16>,
}

impl<'a> OpenCall<'a> {
    fn record(shared: &'a Shared, call: Call) -> Self {
        let mut calls = shared.calls.lock().unwrap();
        calls.push(call);
        Self { shared, index: calls.len() - 1, status: None }
    }
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        if let Ok(mut calls) = self.shared.calls.lock() {
            calls[self.index].ended = Some(Instant::now());
            calls[self.index].status = self.status;
        }
    }
}
