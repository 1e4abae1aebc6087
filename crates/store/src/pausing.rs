//! Pausing the queue or parts of it, and stopping it at a drain's boundary.

use offramp_core::{Action, Boundary, Partition, Pauses, Scope};
use offramp_protocol::Stored;
use redis::Value;

use crate::script::PAUSE;
use crate::{Error, Store, new_token};

/// The field of a drain's boundary. Every other is a scope, as `topic/partition` with `*` for all.
const BOUNDARY: &str = "boundary";

impl Store {
    /// Pauses or resumes a part of the queue. Calls that have been claimed still finish.
    ///
    /// Resuming lifts the pauses within the scope and none that is wider. Resuming the whole queue
    /// also ends a drain.
    pub async fn pause(&self, scope: &Scope, paused: bool) -> Result<(), Error> {
        let mut fields = Vec::new();
        if !paused {
            let within = self.pauses().await?.scopes.into_iter().filter(|old| scope.contains(old));
            fields.extend(within.map(|old| (field(&old), Vec::new())));
            fields.extend(scope.is_whole().then(|| (BOUNDARY.to_owned(), Vec::new())));
        } else if !scope.is_whole() {
            fields.push((field(scope), vec![b'1']));
        }
        self.change_pauses(scope.is_whole().then_some(paused), Vec::new(), fields).await?;
        // The commit records a resume, so that an old snapshot cannot bring the pause back.
        if paused { Ok(()) } else { self.request_commit().await }
    }

    /// Lifts every pause that covers one of these partitions, and no other.
    pub async fn lift_pauses(&self, partitions: &[&Partition]) -> Result<(), Error> {
        let scopes = self.pauses().await?.scopes.into_iter();
        let covering = scopes.filter(|scope| partitions.iter().any(|of| scope.covers(of)));
        let fields = covering.map(|scope| field(&scope)).chain([BOUNDARY.to_owned()]);
        let deleted = fields.map(|field| (field, Vec::new())).collect();
        self.change_pauses(Some(false), Vec::new(), deleted).await
    }

    /// Lets only what is below the boundary run, or with `paused` not even that. Once the inbox
    /// has been empty after this call, the progress covers everything that was reported before it.
    pub async fn stop_at(&self, boundary: &Boundary, paused: bool) -> Result<(), Error> {
        // It names no message. Only a prioritizer that has loaded anew can take it from the inbox,
        // and its first step writes the progress of every partition.
        let event = (Partition::new("", 0), 0, Action::Retry).encode();
        let fields = vec![(BOUNDARY.to_owned(), boundary.encode())];
        self.change_pauses(Some(paused), event, fields).await
    }

    pub async fn pauses(&self) -> Result<Pauses, Error> {
        let mut fields = self.scan(self.keys().pauses()).await?;
        let boundary = fields.remove(BOUNDARY).map(|bytes| Boundary::decode(&bytes)).transpose()?;
        let scope = |field: &String| {
            let (topic, partition) = field.rsplit_once('/')?;
            let topic = (topic != "*").then(|| topic.to_owned());
            Some(Scope { topic, partition: partition.parse().ok() })
        };
        let mut scopes: Vec<_> = fields.keys().filter_map(scope).collect();
        scopes.sort();
        Ok(Pauses { scopes, boundary })
    }

    async fn change_pauses(
        &self,
        whole: Option<bool>,
        event: Vec<u8>,
        fields: Vec<(String, Vec<u8>)>,
    ) -> Result<(), Error> {
        let mut call = PAUSE.call();
        call.key(self.keys().pauses());
        call.arg(whole.map_or("", |paused| if paused { "1" } else { "0" }));
        call.arg(new_token().to_string()).bytes(event).arg(fields.len());
        for (name, value) in fields {
            call.arg(name).bytes(value);
        }
        self.run::<Value>(&call).await.map(drop)
    }
}

fn field(scope: &Scope) -> String {
    let partition = scope.partition.map_or("*".to_owned(), |number| number.to_string());
    format!("{}/{partition}", scope.topic.as_deref().unwrap_or("*"))
}
