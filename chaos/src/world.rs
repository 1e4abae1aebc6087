//! The servers and the fleet, the load on them, and how each fault is done.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use offramp_tests::{Kafka, Ledger, Postgres, Process, Proxy, Scenario, unique, wait};
use serde_json::json;

use crate::schedule::{Fault, Link, Planned, REPLICAS, SERVICES, service_of};
use crate::witness::Witness;
use crate::{Mode, load};

/// Under exactly-once.
pub const ACCOUNTS: u64 = 10_000;
const PARTITIONS: i32 = 4;
/// How long the fleet may take to finish once the last fault is over.
const SETTLING: Duration = Duration::from_secs(300);

pub struct World {
    pub mode: Mode,
    pub spare: bool,
    /// Each replica's processes so far; the last is the living one.
    fleet: Vec<Mutex<Vec<Process>>>,
    pub s: Scenario,
    links: BTreeMap<Link, Proxy>,
    pub handler: Handler,
}

pub enum Handler {
    Http(Witness),
    Postgres(Box<Ledger>),
}

/// A fault that has happened.
pub struct Struck {
    pub fault: Fault,
    pub from: Instant,
    pub until: Instant,
}

impl World {
    pub fn new(mode: Mode, (spare, set_aside): (bool, bool), offramp: Option<PathBuf>) -> Self {
        let (kafka, to_kafka) = Kafka::behind_proxy();
        let builder = Scenario::builder().kafka(kafka).partitions(PARTITIONS);
        let s = offramp.into_iter().fold(builder, |builder, path| builder.offramp(path)).build();
        s.set("delivery", mode.name()).set("concurrency", 4);
        if mode != Mode::AtMostOnce {
            s.set("order", "key").set("retry.max_attempts", 0);
        }
        let (handler, to_handler) = if mode == Mode::ExactlyOnce {
            let ledger = Ledger::new(Postgres::new(&[]), ACCOUNTS);
            ledger.db.query("ALTER TABLE accounts ADD payments bigint NOT NULL DEFAULT 0");
            let proxy = Proxy::to(ledger.db.port());
            s.set("handler", ledger.handler());
            s.set("handler.url", ledger.db.url().replace(&ledger.db.address(), &proxy.address()));
            s.set(
                "handler.statement",
                Ledger::STATEMENT.replace("SET", "SET payments = payments + 1,"),
            );
            (Handler::Postgres(Box::new(ledger)), proxy)
        } else {
            let witness = Witness::start();
            let proxy = Proxy::to(witness.port);
            let url = format!("http://{}/", proxy.address());
            s.set("handler", json!({ "type": "http", "url": url, "batch": 250 }));
            (Handler::Http(witness), proxy)
        };
        if set_aside {
            // A queue with priorities reads past a full budget.
            s.set("max_staged", "768KiB")
                .set("max_parked", "64KiB")
                .set("priority.header", "priority");
        }
        if spare {
            // A worker that is kept from the CPU for a whole lease has not been spared.
            s.set("lease", "4s");
        }
        // A worker that is thawed still sends what it was about to, so `settle` must outlast a freeze.
        // An older build that is being compared has no such setting.
        if s.offramp(&["schema"]).stdout.contains("\"settle\"") {
            s.set("settle", "6s");
        }
        let links = BTreeMap::from([
            (Link::WorkersToRedis, Proxy::to(s.redis.port())),
            (Link::OthersToRedis, Proxy::to(s.redis.port())),
            (Link::WorkersToHandler, to_handler),
            (Link::AllToKafka, to_kafka),
        ]);
        let fleet = (0..SERVICES.len() * REPLICAS).map(|_| Mutex::default()).collect();
        let world = Self { mode, spare, fleet, s, links, handler };
        (0..world.fleet.len()).for_each(|process| world.start(process));
        (0..PARTITIONS).for_each(|partition| world.s.await_committed(partition, 0));
        world
    }

    /// Produces the messages over `span` while the faults happen.
    pub fn suffer(&self, schedule: Vec<Planned>, messages: u64, span: Duration) -> Vec<Struck> {
        let mut by_target = BTreeMap::<_, Vec<_>>::new();
        for planned in schedule {
            by_target.entry(planned.fault.target()).or_default().push(planned);
        }
        let began = Instant::now();
        let strike = |Planned { fault, at, lasting }| {
            sleep(at.saturating_sub(began.elapsed()));
            eprintln!(
                "{:6.1} s  {} for {lasting:.1?}",
                began.elapsed().as_secs_f64(),
                fault.describe()
            );
            let from = Instant::now();
            self.strike(fault, lasting);
            Struck { fault, from, until: Instant::now() }
        };
        thread::scope(|scope| {
            let spawn =
                |faults: Vec<_>| scope.spawn(|| faults.into_iter().map(strike).collect::<Vec<_>>());
            let threads: Vec<_> = by_target.into_values().map(spawn).collect();
            self.produce(messages, began, span);
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Waits until the fleet that has suffered finishes by itself, and stops it.
    pub fn settle(&self) {
        let s = &self.s;
        let ends = s.kafka.ends(&s.topic);
        wait::within(SETTLING, "the queue to finish", || {
            let committed = (0..).zip(&ends).all(|(n, end)| s.committed(n) == Some(*end));
            (committed && s.status().is_idle()).then_some(())
        });
        let living: Vec<_> = (0..self.fleet.len()).map(|process| self.living(process)).collect();
        living.iter().for_each(Process::terminate);
        living.iter().for_each(|process| _ = process.wait().assert_code(0));
        if self.mode == Mode::AtMostOnce {
            // Here the commit runs ahead, so dead letters may still be on their way.
            self.fleet[0].lock().unwrap().push(s.start(&[
                "run",
                "--until-drained",
                "--log-format=json",
            ]));
            self.fleet[0].lock().unwrap().last().unwrap().wait().assert_code(0);
        }
    }

    pub fn logs(&self) -> Vec<(String, String)> {
        let all = self.fleet.iter().flat_map(|replica| replica.lock().unwrap().clone());
        all.map(|process| (format!("{}-{}", process.name(), process.id()), process.log())).collect()
    }

    /// Everything else of the run is deleted when it ends.
    pub fn save_logs(&self) -> PathBuf {
        let dir = std::env::temp_dir().join(unique("offramp-chaos"));
        fs::create_dir(&dir).unwrap();
        for (name, log) in self.logs() {
            fs::write(dir.join(name.replace(' ', "_")), log).unwrap();
        }
        dir
    }

    fn produce(&self, messages: u64, began: Instant, span: Duration) {
        let properties = [("enable.idempotence", "true"), ("linger.ms", "20")];
        let producer = self.s.kafka.producer(&properties);
        for number in 0..messages {
            if number % 50 == 0 {
                sleep(
                    span.mul_f64(number as f64 / messages as f64).saturating_sub(began.elapsed()),
                );
            }
            let record = match &self.handler {
                Handler::Http(_) => load::record(number, self.mode),
                Handler::Postgres(ledger) => ledger.payment(number),
            };
            producer.enqueue(&self.s.topic, &record);
        }
        producer.flush();
    }

    fn strike(&self, fault: Fault, lasting: Duration) {
        let Scenario { redis, kafka, .. } = &self.s;
        match fault {
            Fault::Kill(process) => {
                self.living(process).kill();
                sleep(lasting);
                self.start(process);
            }
            Fault::Freeze(process) => {
                let process = self.living(process);
                process.freeze();
                sleep(lasting);
                process.thaw();
            }
            Fault::Cut(link) => {
                self.links[&link].drop_replies();
                sleep(lasting / 2);
                self.links[&link].cut();
                sleep(lasting / 2);
                self.links[&link].restore();
            }
            Fault::FlushRedis => redis.flush(),
            Fault::RestoreRedis { recent } => {
                if recent {
                    redis.snapshot();
                    sleep(lasting / 2);
                }
                redis.restart();
                sleep(lasting / 2);
                redis.snapshot();
            }
            Fault::FreezeRedis => {
                redis.freeze();
                sleep(lasting);
                redis.thaw();
            }
            Fault::RestartKafka => {
                kafka.server().kill();
                kafka.start();
            }
            Fault::RestartPostgres => {
                let Handler::Postgres(ledger) = &self.handler else { unreachable!("it has none") };
                ledger.db.restart();
                ledger.db.query("SELECT 1");
            }
        }
    }

    fn start(&self, process: usize) {
        let service = service_of(process);
        let link = if service == "worker" { Link::WorkersToRedis } else { Link::OthersToRedis };
        let mut command = self.s.command("offramp");
        command.args(["run", "--only", service]).env("OFFRAMP_LOG_FORMAT", "json");
        command.env("OFFRAMP_REDIS__URL", format!("redis://{}", self.links[&link].address()));
        self.fleet[process].lock().unwrap().push(self.s.spawn(&mut command));
    }

    /// No fault is a reason for a service to give up.
    fn living(&self, process: usize) -> Process {
        let process = self.fleet[process].lock().unwrap().last().cloned().unwrap();
        assert!(process.is_running(), "`{}` has ended by itself", process.name());
        process
    }
}
