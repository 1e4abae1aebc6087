//! A value of every stored type, with every variant of every enum.
//!
//! Most formats are positional, so within a value no two fields of one type are equal: swapping
//! them must change what is read.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use offramp_core::*;
use offramp_protocol::letter::{self, Envelope};
use offramp_protocol::*;

const TOPIC_ID: TopicId = TopicId(*b"0123456789abcdef");
const TRACE: TraceContext = *b"sixteen-byte-id:and-span";
const PAYLOAD: PayloadId = PayloadId { batch: BatchId(0xfedc_ba98_7654_3210), edition: 2 };
const REASONS: [(&str, Reason); 5] = [
    ("rejected", Reason::Rejected),
    ("exhausted", Reason::Exhausted),
    ("crashed", Reason::Crashed),
    ("invalid", Reason::Invalid),
    ("unknown", Reason::Unknown),
];

type Check = Box<dyn Fn(&[u8])>;

pub struct Sample {
    pub name: String,
    /// As they are written today.
    pub bytes: Vec<u8>,
    /// Panics unless the given bytes are read as the sample's value.
    pub check: Check,
}

pub fn all() -> Vec<Sample> {
    let parts = [batches(), runs(), partitions(), events(), operations(), payloads(), letters()];
    parts.into_iter().flatten().collect()
}

fn sample(name: &str, bytes: impl Into<Vec<u8>>, check: impl Fn(&[u8]) + 'static) -> Sample {
    Sample { name: name.to_owned(), bytes: bytes.into(), check: Box::new(check) }
}

fn stored<T: Stored + PartialEq + Debug + 'static>(name: &str, value: T) -> Sample {
    sample(name, value.encode(), move |bytes| assert_eq!(T::decode(bytes).as_ref(), Ok(&value)))
}

fn partition() -> Partition {
    Partition::new("emails", 3)
}

fn time(millis: u64) -> Timestamp {
    Timestamp(1_700_000_000_000 + millis)
}

fn message(slot: u16) -> MessageRef {
    MessageRef { batch: PAYLOAD.batch, slot }
}

fn levels() -> Vec<String> {
    vec!["high".into(), "low".into()]
}

fn note(fate: Fate) -> Note {
    Note {
        attempts: 300,
        losses: 2,
        due: time(1),
        busy_at: Some(9),
        failed_at: time(2),
        error: "é".into(),
        fate,
        unreceipted: true,
    }
}

fn standing() -> Standing {
    Standing {
        generation: 4,
        topic_id: TOPIC_ID,
        labelling: 0x0102_0304_0506_0708,
        left: vec![vec![10..12, 20..21, 300..Offset::MAX].into(), Offsets::from_start(15)],
        ahead: 11,
        version: 700,
    }
}

fn batches() -> Vec<Sample> {
    let entry = |offset, slot, key, due, priority| Entry {
        offset,
        // Staged messages must stay in one chain with their key's later ones.
        key: key_hash(key),
        due,
        bytes: 200 + u32::from(slot),
        slot,
        priority: Priority(priority),
    };
    let index = Index {
        id: PAYLOAD,
        partition: partition(),
        opening: Token(5),
        labelling: 6,
        levels: levels(),
        account: "low".into(),
        staged_at: time(1),
        entries: vec![
            entry(1 << 40, 0, None, Timestamp(0), 1),
            entry((1 << 40) + 5, 2, Some(&b""[..]), time(2), 0),
            entry((1 << 40) + 9000, 1023, Some(&b"key"[..]), time(3), 1),
        ],
        invalid: [(2, Index::TOO_LARGE.into())].into(),
        traces: [(1023, TRACE)].into(),
    };
    // What a batch without marks is taken to have cost, when it is freed.
    let charge = Charge::fresh(&index);
    let fates = [Fate::Held(Reason::Crashed)].into_iter().chain(REASONS.map(|of| Fate::Dead(of.1)));
    let notes = (1..).zip(fates.map(note)).chain([(1000, Note::default())]).collect();
    let marks =
        Marks { finished: vec![0x81, 2], notes, charge: Charge { parked: true, bytes: 900 } };
    vec![
        stored("index", index),
        stored("marks", marks),
        stored("marks.fresh", Marks { charge, ..Marks::default() }),
    ]
}

fn run() -> Run {
    let ticket = |slot, attempt, follows| Ticket {
        payload: 1,
        start: 70_000 + u32::from(slot),
        bytes: 200,
        slot,
        attempt,
        priority: Priority(1),
        follows,
    };
    let header = RunHeader {
        lane: Lane::Work(Priority(1)),
        turn: time(1),
        first_offset: 40,
        ready_at: time(2),
        partition: partition(),
        topic_id: TOPIC_ID,
        generation: 4,
        levels: levels(),
        ordered: true,
        alone: false,
        payloads: vec![PayloadId { batch: BatchId(7), edition: 0 }, PAYLOAD],
        letters: Vec::new(),
    };
    let tickets = vec![
        ticket(5, 3, false),
        ticket(6, Ticket::MAX_ATTEMPT, true),
        ticket(1023, Ticket::GIVEN_UP, false),
    ];
    Run { header, tickets }
}

fn letter(reason: Reason) -> Letter {
    Letter { message: message(5), reason, attempts: 25, failed_at: time(3), error: "no: é".into() }
}

fn runs() -> Vec<Sample> {
    let mut alone = run();
    alone.tickets.truncate(1);
    let mut dead = alone.clone();
    (alone.header.ordered, alone.header.alone) = (false, true);
    (dead.header.lane, dead.header.letters) = (Lane::Dead, vec![letter(Reason::Exhausted)]);
    vec![stored("run", run()), stored("run.alone", alone), stored("run.dead", dead)]
}

fn cursors() -> Cursors {
    let rules = Rules {
        levels: levels(),
        default: Priority(1),
        header: Some("priority".into()),
        field: Some("/tier".into()),
        values: [("gold".into(), Priority(0))].into(),
        topics: [("emails".into(), Priority(1))].into(),
    };
    let apart = Labelling { rules, united: false };
    // The hash is stored too, and must stay that of these rules.
    let standing = Standing { labelling: apart.hash(), ..standing() };
    let mut cursors = Cursors::open(&standing, &apart, Token(5));
    cursors.relabel(&Labelling { rules: Rules::default(), united: true });
    cursors
}

fn progress(whereabouts: Whereabouts) -> Progress {
    let holder = Explanation {
        offset: 10,
        priority: "low".into(),
        staged_at: time(4),
        whereabouts,
        history: note(Fate::Open),
        message: message(5),
        payload: (PAYLOAD, 100, 200),
        trace: Some(TRACE),
    };
    Progress {
        partition: partition(),
        standing: standing(),
        holder: Some(holder),
        held: 2,
        first_held: None,
        newest_finished: 299,
        released: 8,
    }
}

fn partitions() -> Vec<Sample> {
    let mut held = progress(Whereabouts::Held(Reason::Invalid));
    held.first_held = held.holder.take();
    let totals = Totals {
        staged: 1,
        done: 2,
        dead: 3,
        failed: 4,
        unknown_priorities: 5,
        handled: 6,
        busy: Duration::new(7, 8),
    };
    let counts = Counts { name: "low".into(), out: 9, blocked: 10, parked: 11, dying: 12 };
    let summary =
        Summary { totals, batches: 13, gate: Some(Priority(1)), priorities: vec![counts] };
    vec![
        stored("cursors", cursors()),
        stored("progress.out", progress(Whereabouts::Out)),
        stored("progress.behind", progress(Whereabouts::Behind { offset: 9, parked: true })),
        stored("progress.due", progress(Whereabouts::Due(time(5)))),
        stored("progress.held", held),
        stored("progress.dying", progress(Whereabouts::Dying(Reason::Unknown))),
        stored("progress.paused", progress(Whereabouts::Paused)),
        stored("summary", summary),
        stored("confirmed", Confirmed { generation: 4, topic_id: TOPIC_ID, position: 10 }),
        stored("traced", Traced { context: TRACE, partition: partition(), offset: 9, at: time(1) }),
        sample("commit", encode_mark(&Mark::new("jobs", standing())), |bytes| {
            let mark = Mark::new("jobs", standing());
            assert_eq!(decode_mark(bytes), Ok(Some(mark)));
        }),
    ]
}

/// The other events of the inbox are runs and indexes, or empty.
fn events() -> Vec<Sample> {
    let outcomes = [
        Outcome::Done,
        Outcome::Retry { after: Some(Duration::new(1, 2)), error: "retry".into() },
        Outcome::Busy { after: None, error: "busy".into() },
        Outcome::Reject { error: "reject".into() },
        Outcome::Returned,
        Outcome::Cancelled,
        Outcome::Missing { edition: 2 },
    ];
    let mut report = Report::default();
    (300..).zip(outcomes).for_each(|(slot, outcome)| report.push(message(slot), outcome));
    report.push(MessageRef { batch: BatchId(7), slot: 4 }, Outcome::Done);
    (report.letters, report.starts) = (true, vec![(message(300), time(1))]);
    (report.handled, report.busy) = (8, Duration::new(9, 10));
    let staged = Staged {
        partition: partition(),
        opening: Token(5),
        standing: standing(),
        more_coming: true,
        unknown_priorities: 6,
    };
    vec![
        stored("staged", staged),
        stored("report", report),
        stored("committed", (partition(), 4_u32, 10_i64)),
        stored("command.retry", (partition(), 10_i64, Action::Retry)),
        stored("command.dead-letter", (partition(), 10_i64, Action::DeadLetter)),
    ]
}

fn problem(code: Code, severity: Severity) -> Problem {
    Problem { severity, ..Problem::new(code, time(1), "what", "how") }
}

/// Codes are stored by name.
fn codes() -> Sample {
    use Code::*;
    #[rustfmt::skip]
    let codes = [
        RedisDenied, RedisDown, KafkaDenied, KafkaDown, GroupInUse, TopicMissing, NoOffsets,
        OtherOrigin, CommitFailing, ReadFailing, ServiceMissing, NoWorkers, HandlerDown,
        DeadLetterFailing, RetentionLoss, MessagesLost, BelowFloor, KeyHeld, ParkedFull, RedisFull,
        RedisEvicting, SettingsDiffer, TopicRecreated, StateLost, CommitHeld, Paused, RateLimited,
        Starved, StagingFull, Other,
    ];
    sample("codes", serde_json::to_vec(&codes).unwrap(), move |bytes| {
        assert_eq!(serde_json::from_slice::<Vec<Code>>(bytes).unwrap(), codes);
    })
}

fn operations() -> Vec<Sample> {
    let process = Process {
        slots: None,
        service: "worker".into(),
        name: "host:1".into(),
        active: true,
        settings: BTreeMap::from_iter(
            [Order::None, Order::Key, Order::Partition]
                .map(Order::name)
                .into_iter()
                .zip([Delivery::AtLeastOnce, Delivery::AtMostOnce, Delivery::ExactlyOnce])
                .map(|(order, delivery)| (order.to_owned(), delivery.name().to_owned())),
        ),
        problems: vec![
            problem(Code::RedisFull, Severity::Warning),
            problem(Code::Paused, Severity::Info),
        ],
    };
    let notice = problem(Code::RetentionLoss, Severity::Error).at(&partition(), 10);
    let seek = |target, topic: Option<&str>, partition| SeekRequest {
        id: Token(u64::MAX),
        scope: Scope { topic: topic.map(str::to_owned), partition },
        target,
        expires: time(1),
    };
    let moved = Move { partition: partition(), from: Some(10), to: 20, skipped: 8, repeated: 1 };
    let scale = Scale {
        queue: "jobs".into(),
        service: "worker".into(),
        current: 1,
        desired: 2,
        backlog: 3,
        reason: "why".into(),
    };
    let event = ScaleEvent::new("id".into(), time(1), scale.clone());
    vec![
        stored("process", process),
        stored("notice", Problem { until: Some(20), ..notice }),
        codes(),
        stored(
            "boundary",
            Boundary::from([(partition(), 10), (Partition::new("sms", 0), 1 << 40)]),
        ),
        stored("seek.earliest", seek(SeekTarget::Earliest, None, None)),
        stored("seek.latest", seek(SeekTarget::Latest, Some("emails"), None)),
        stored("seek.offset", seek(SeekTarget::Offset(20), Some("emails"), Some(3))),
        stored("seek.time", seek(SeekTarget::Time(time(2)), None, Some(3))),
        stored("seek.moved", SeekAnswer::Moved(vec![moved])),
        stored("seek.failed", SeekAnswer::Failed("why".into())),
        stored("scale", (scale, time(1))),
        sample("scale.event", event.to_json(), move |bytes| {
            assert_eq!(ScaleEvent::from_json(bytes).as_ref(), Ok(&event));
        }),
    ]
}

const OWN_HEADERS: [Header<'static>; 3] =
    [(b"name", Some(b"\0\xff")), (b"null", None), (b"empty", Some(b""))];

fn record() -> Record<'static> {
    let headers = Box::leak(Box::<RecordWriter>::default()).headers(OWN_HEADERS.into_iter());
    Record {
        offset: 1 << 40,
        timestamp: 1_600_000_000_000,
        trace: None,
        key: Some(b"key"),
        headers,
        value: Some(b"value"),
        origin: None,
    }
}

/// What the letter of [`record`] says. Receipts are named after this id, so it may never change.
fn envelope(reason: &'static str) -> Envelope<'static> {
    let id = IdPrefix::new("mailer", &partition(), TOPIC_ID).id(1 << 40, 1_600_000_000_000);
    Envelope {
        own: record().headers,
        id: id.leak(),
        queue: "jobs",
        topic: "emails",
        topic_id: TOPIC_ID,
        partition: 3,
        offset: 1 << 40,
        timestamp: 1_600_000_000_000,
        failed_at: instant(time(3)),
        attempts: 25,
        reason,
        error: "no: é",
        priority: "low",
    }
}

fn redriven() -> Record<'static> {
    let copy = Record { offset: 77, timestamp: 1, trace: Some(&TRACE), ..record() };
    envelope("rejected").revive(copy, Box::leak(Box::default()))
}

fn payloads() -> Vec<Sample> {
    let payload = |name, record: Record<'static>| {
        let mut bytes = Vec::new();
        record.write(&mut bytes);
        sample(name, bytes, move |bytes| {
            let read = Record::read(bytes).unwrap();
            assert_eq!(read, record);
            // Headers and origins compare as bytes, which says nothing of how they are read.
            assert_eq!(Vec::from_iter(read.headers), OWN_HEADERS);
            if let Some(origin) = read.origin {
                assert_eq!((origin.id(), origin.topic()), (envelope("").id, "emails"));
                assert_eq!(
                    (origin.topic_id(), origin.partition(), read.position()),
                    (TOPIC_ID, 3, 77)
                );
            }
        })
    };
    vec![
        payload("payload", record()),
        payload("payload.null-key", Record { key: None, value: Some(b""), ..record() }),
        payload("payload.null-value", Record { key: Some(b""), value: None, ..record() }),
        payload("payload.sampled", Record { trace: Some(&TRACE), timestamp: -1, ..record() }),
        payload("payload.redriven", redriven()),
    ]
}

/// The headers that a dead letter adds, and that its redriven copy keeps, as `name=value;`.
fn letters() -> Vec<Sample> {
    let omitted = sample("letter.omitted", letter::OMITTED, |name| {
        assert_eq!(name, letter::OMITTED.as_bytes())
    });
    let sample =
        |name: &str, record: Record<'_>, run: Run, (word, reason): (&'static str, Reason)| {
            let place = (&run.header, &run.tickets[0]);
            let added = letter::headers(("jobs", "mailer"), place, &record, &letter(reason));
            let text = String::from_iter(added.map(|(name, value)| format!("{name}={value};")));
            sample(&format!("letter.{name}"), text, move |bytes| {
                let pairs = str::from_utf8(bytes).unwrap().split_terminator(';');
                let added = pairs.map(|pair| pair.split_once('=').unwrap());
                let added = added.map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
                let mut writer = RecordWriter::default();
                let headers = writer.headers(OWN_HEADERS.into_iter().chain(added));
                assert_eq!(Envelope::read(headers), Some(envelope(word)));
            })
        };
    let mut of_copies = run();
    of_copies.header.partition = Partition::new("mailer.redrive", 0);
    let again = sample("again", redriven(), of_copies, REASONS[0]);
    REASONS
        .map(|of| sample(of.0, record(), run(), of))
        .into_iter()
        .chain([again, omitted])
        .collect()
}
