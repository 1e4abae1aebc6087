//! The part of the diagnosis that reports producers' open transactions, which keep the records
//! behind them from being read.

use offramp_core::{Timestamp, count};
use offramp_protocol::{Code, Problem};

use crate::KafkaView;

pub(crate) fn open_transactions(
    kafka: &KafkaView,
    now: Timestamp,
) -> impl Iterator<Item = Problem> {
    kafka.long_transactions.iter().map(move |partition| {
        let (from, end) = (kafka.stable_ends[partition], kafka.ends[partition]);
        let message = format!(
            "a producer's transaction is open at offset {from} of {partition}, so {} records from \
             there on cannot be read yet",
            count(end.abs_diff(from))
        );
        let remedy = "they run when it commits, aborts or times out; if it hangs, \
            kafka-transactions.sh finds and aborts it";
        Problem::new(Code::OpenTransaction, now, message, remedy).at(partition, from)
    })
}
