//! Operators' calls to pause and resume the queue or parts of it, and to stop it at a drain's
//! boundary, which is an offset for each partition.

use offramp_core::{DrainBoundary, Partition, Pauses, Scope};
use offramp_protocol::{BOUNDARY_FIELD, Stored, decode_pauses, scope_field};
use redis::Value;

use crate::script::PAUSE;
use crate::{Error, Store, new_token};

impl Store {
    /// Pauses or resumes a part of the queue. Messages that workers have claimed still finish.
    ///
    /// Resuming lifts the pauses within the scope and none that is wider. Resuming the whole queue
    /// also ends a drain.
    pub async fn pause(&self, scope: &Scope, paused: bool) -> Result<(), Error> {
        let mut fields = Vec::new();
        if !paused {
            let within = self.pauses().await?.scopes.into_iter().filter(|old| scope.contains(old));
            fields.extend(within.map(|old| (scope_field(&old), Vec::new())));
            fields.extend(scope.is_whole().then(|| (BOUNDARY_FIELD.to_owned(), Vec::new())));
        } else if !scope.is_whole() {
            fields.push((scope_field(scope), vec![b'1']));
        }
        self.change_pauses(scope.is_whole().then_some(paused), fields).await?;
        // A resume is recorded in the commit metadata, so that restoring an old Redis snapshot
        // cannot bring the pause back.
        if paused { Ok(()) } else { self.request_commit().await }
    }

    /// Lifts the pauses that cover any of these partitions, including that of the whole queue, and
    /// ends any drain.
    pub async fn lift_pauses(&self, partitions: &[&Partition]) -> Result<(), Error> {
        let scopes = self.pauses().await?.scopes.into_iter();
        let covering = scopes.filter(|scope| partitions.iter().any(|of| scope.covers(of)));
        let fields = covering.map(|scope| scope_field(&scope)).chain([BOUNDARY_FIELD.to_owned()]);
        let deleted = fields.map(|field| (field, Vec::new())).collect();
        self.change_pauses(Some(false), deleted).await
    }

    /// Lets only messages below the boundary run, or none at all with `paused`. Once the inbox has
    /// been empty after this call, the stored progress covers every outcome reported before it.
    pub async fn stop_at(&self, boundary: &DrainBoundary, paused: bool) -> Result<(), Error> {
        let fields = vec![(BOUNDARY_FIELD.to_owned(), boundary.encode())];
        self.change_pauses(Some(paused), fields).await
    }

    pub async fn pauses(&self) -> Result<Pauses, Error> {
        Ok(decode_pauses(&Vec::from_iter(self.scan(self.keys().pauses()).await?))?)
    }

    async fn change_pauses(
        &self,
        whole: Option<bool>,
        fields: Vec<(String, Vec<u8>)>,
    ) -> Result<(), Error> {
        let mut call = PAUSE.call();
        call.key(self.keys().pauses());
        call.arg(whole.map_or("", |paused| if paused { "1" } else { "0" }));
        call.arg(new_token().to_string()).arg(fields.len());
        for (name, value) in fields {
            call.arg(name).bytes(value);
        }
        self.run::<Value>(&call).await.map(drop)
    }
}
