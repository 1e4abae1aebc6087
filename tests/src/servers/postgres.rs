use std::ops::Deref;

use rustix::process::Signal;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::{Server, script};
use crate::{free_port, scratch_dir, wait};

/// A private PostgreSQL.
pub struct Postgres(Server);

impl Postgres {
    /// Starts one with extra arguments, such as `["-c", "fsync=off"]`.
    pub fn new(arguments: &[&str]) -> Self {
        let port = free_port();
        let mut command = script("postgres");
        command.arg(scratch_dir("postgres")).arg(port.to_string());
        // Only the server is ever killed, and with fsync its recovery would wait for the whole disk.
        command.args(["-c", "fsync=off"]).args(arguments);
        let postgres = Self(Server::new("postgres", port, command));
        postgres.start();
        postgres.query("SELECT 1");
        postgres
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@{}/postgres", self.address())
    }

    /// Starts a PgBouncer in transaction mode, whose clients share so many connections.
    pub fn pooler(&self, connections: u32) -> Server {
        let (port, mut command) = (free_port(), script("pgbouncer"));
        command.arg(scratch_dir("pgbouncer"));
        command.args([port.into(), self.port().into(), connections].map(|n: u32| n.to_string()));
        let pooler = Server::new("pgbouncer", port, command);
        pooler.start();
        pooler
    }

    /// Ends it as a crash would. `kill` would leave its backends and its shared memory behind.
    pub fn crash(&self) {
        let process = self.process();
        process.signal(Signal::CONT);
        process.signal(Signal::QUIT);
        process.wait();
        // Reaps it: while its id is taken, a new server thinks that the old one still runs.
        self.0.process.lock().unwrap().take();
    }

    pub fn restart(&self) {
        self.crash();
        self.start();
    }

    /// Runs statements once the server accepts them, and returns their rows as text.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Vec<Option<String>>> {
        let (client, connection) = wait::some("PostgreSQL to accept a connection", || {
            wait::block_on(tokio_postgres::connect(&self.url(), NoTls)).ok()
        });
        let reply = wait::block_on(async {
            tokio::spawn(connection);
            client.simple_query(sql).await
        });
        let reply = reply.unwrap_or_else(|error| panic!("{sql} failed: {error:?}"));
        let rows = reply.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        rows.map(|row| (0..row.len()).map(|i| row.get(i).map(str::to_owned)).collect()).collect()
    }

    /// The one number that a query returns.
    #[track_caller]
    pub fn number(&self, sql: &str) -> i64 {
        self.query(sql)[0][0].as_deref().expect("not null").parse().unwrap()
    }
}

impl Deref for Postgres {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if self.0.process.get_mut().is_ok_and(|process| process.is_some()) {
            self.crash();
        }
    }
}
