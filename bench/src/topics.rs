//! The preloaded topics.

use offramp_tests::{Kafka, Producer, Record};

pub const PARTITIONS: i32 = 4;
pub const MESSAGE_BYTES: usize = 200;
const KEYS: u32 = 10_000;

/// Which messages have a `priority` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mix {
    /// Only the very last, which a queue without priority rules takes for a normal one.
    Last,
    OneInAThousand,
    Thirds,
}

/// The partition whose last message is the urgent one of [`Mix::Last`].
pub const URGENT_PARTITION: i32 = 0;

/// What a growth case varies.
#[derive(Clone, Copy)]
pub struct Shape {
    pub messages: u64,
    pub partitions: i32,
    pub keys: u32,
    pub bytes: usize,
}

impl Shape {
    pub fn usual(messages: u64) -> Self {
        Self { messages, partitions: PARTITIONS, keys: KEYS, bytes: MESSAGE_BYTES }
    }
}

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub ends: Vec<i64>,
}

impl Topic {
    /// Loads the topic, unless an earlier run did.
    pub fn load(kafka: &Kafka, mix: Mix, messages: u64) -> Self {
        let name = format!("offramp-bench-{mix:?}-{messages}").to_lowercase();
        Self::load_with(kafka, name, PARTITIONS, messages, |producer, name| {
            let mut random = fastrand::Rng::with_seed(1);
            for number in 0..messages - 1 {
                let key = format!("key-{}", random.u32(..KEYS));
                producer.enqueue(name, &mix.record(number).key(key));
            }
            producer.flush();
            let last = mix.record(messages - 1).partition(URGENT_PARTITION);
            producer.send(name, [if mix == Mix::Last { last.priority("high") } else { last }]);
        })
    }

    /// Loads a topic of another shape. Each key stays in one partition, and the partitions take
    /// turns in stretches, so that Kafka's batches are about as large however many there are.
    pub fn load_shaped(kafka: &Kafka, shape: Shape) -> Self {
        let Shape { messages, partitions, keys, bytes } = shape;
        let name = format!("offramp-bench-{messages}x{bytes}-p{partitions}-k{keys}");
        Self::load_with(kafka, name, partitions, messages, |producer, name| {
            let (mut random, stretch) = (fastrand::Rng::with_seed(1), (100_000 / bytes).max(1));
            for number in 0..messages {
                let partition = (number / stretch as u64 % partitions as u64) as i32;
                let key = format!("key-{partition}-{}", random.u32(..keys / partitions as u32));
                let record = Record::numbered(number).padded(bytes);
                producer.enqueue(name, &record.key(key).partition(partition));
            }
            producer.flush();
        })
    }

    /// Has `produce` fill a topic, unless an earlier run did.
    pub fn load_with(
        kafka: &Kafka,
        name: String,
        partitions: i32,
        messages: u64,
        produce: impl FnOnce(&Producer, &str),
    ) -> Self {
        let found = Self { ends: kafka.ends(&name), name };
        if found.messages() >= messages {
            return found;
        }
        let name = found.name;
        if !found.ends.is_empty() {
            kafka.delete_topic(&name);
        }
        eprintln!("  loading {name}");
        kafka.create_topic(&name, partitions, &[("retention.ms", "-1")]);
        produce(&kafka.producer(&[("linger.ms", "20")]), &name);
        Self { ends: kafka.ends(&name), name }
    }

    pub fn messages(&self) -> u64 {
        self.ends.iter().sum::<i64>() as u64
    }
}

impl Mix {
    fn record(self, number: u64) -> Record {
        let record = Record::numbered(number).padded(MESSAGE_BYTES);
        match self {
            Self::OneInAThousand if number % 1_000 == 999 => record.priority("high"),
            Self::Thirds => record.priority(["high", "normal", "low"][number as usize % 3]),
            _ => record,
        }
    }
}
