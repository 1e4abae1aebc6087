//! Samples of what the state topic, the parked topic and their ways through Redis hold.

use std::sync::Arc;

use offramp_core::*;
use offramp_protocol::*;

use super::{
    FormatSample, PAYLOAD, TOPIC_ID, partition, progress, record, retry_state, sample, stored,
    time, unfinished,
};

pub fn all() -> Vec<FormatSample> {
    let mut older = state();
    older.unfinished.offsets = Offsets::from_start(10);
    Arc::make_mut(&mut older.histories).insert(13, RetryState::default().into());
    let change = state().change_since(&older);
    let entry =
        JournalEntry { partition: partition(), id: Token(7), follows: Some(Token(8)), change };
    let metadata = CommitMetadata {
        awaits_offsets: true,
        pauses: pauses(),
        checkpoint: Some(90),
        ..CommitMetadata::new("jobs", state().unfinished)
    };
    let waiting = Progress {
        needs_checkpoint: true,
        release_request: Some(Token(9)),
        ..progress(WaitingFor::Worker)
    };
    let key = StateKey { term: Token(0xabc), number: 12 };
    let mut samples = vec![
        stored("restored", state()),
        stored("journal", entry),
        stored("pauses", pauses()),
        stored("progress.releasing", waiting),
        stored("commit.checkpoint", metadata),
        sample("state.key", key.encode(), move |bytes| {
            assert_eq!(StateKey::decode(bytes), Some(key))
        }),
        state_record(),
    ];
    samples.extend(parked());
    samples
}

fn state() -> PartitionCheckpoint {
    let read_end = Some(ReadEnd { offset: 310, leader_epoch: 6 });
    let histories = [(10, Disposition::Hold(Reason::Exhausted)), (20, Disposition::Run)];
    PartitionCheckpoint {
        unfinished: UnfinishedOffsets { read_end, ..unfinished() },
        in_doubt: vec![10..11, 15..16].into(),
        histories: Arc::new(histories.map(|(at, of)| (at, retry_state(of).into())).into()),
    }
}

fn pauses() -> PauseHistory {
    let scope = |partition| Scope { topic: Some("emails".into()), partition };
    let changes = [
        (time(1), PauseChange::Pause(scope(None))),
        (time(2), PauseChange::Resume(scope(Some(3)))),
        (time(3), PauseChange::Drain { boundary: [(partition(), 10)].into(), paused: true }),
    ];
    PauseHistory { changes: changes.into() }
}

fn state_record() -> FormatSample {
    let checkpoint =
        Checkpoint { partitions: [(partition(), state().into())].into(), pauses: pauses() };
    let record = encode_state_records(&checkpoint.change_since(&Checkpoint::default())).concat();
    sample("state.value", record, move |bytes| {
        let mut terms = Terms::default();
        terms.add(0, Token(1), 0, Vec::new());
        terms.add(1, Token(1), 1, bytes.to_vec());
        assert_eq!(decode_checkpoint(terms), Ok(Some(checkpoint.clone())));
    })
}

fn parked() -> [FormatSample; 4] {
    let message = ParkedMessage {
        offset: record().offset,
        covers_from: record().offset - 2,
        key: 11,
        due: time(1),
        level: "low".into(),
        invalid: Some(Invalid::Header { error: "why".into() }),
    };
    let offsets = vec![10..12, 20..21].into();
    let query =
        ParkedQuery { id: Token(7), partition: partition(), generation: 4, offsets, log_start: 9 };
    let page =
        ParkedPage { messages: vec![(message.clone(), Some((PAYLOAD, 100, 200)))], next: Some(30) };
    let mut payload = Vec::new();
    record().write(&mut payload);
    [
        stored("parked.query", query),
        stored("parked.page", page),
        stored("parked.value", ParkedCopy { generation: 4, topic_id: TOPIC_ID, message, payload }),
        sample("parked.key", ParkedCopy::key(&partition(), 10), |bytes| {
            assert_eq!(ParkedCopy::decode_key(bytes), Some((partition(), 10)));
        }),
    ]
}
