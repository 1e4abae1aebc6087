//! A run, in a form that the claim script can cut without understanding it.
//!
//! ```text
//! version u8 | flags u8 | mean payload size u32 | where the tickets start u32 | header | tickets
//! ticket: follows + 2 × priority u8 | attempt u24 | payload u16 | slot u16 | start u32 | size u32
//! ```
//!
//! Numbers are little-endian. Everything before the tickets, followed by any whole chains of
//! them, is again a run.

use offramp_core::{Priority, Run, RunHeader, Ticket};

use crate::stored::{VERSION, append, body, take};
use crate::{Error, Stored};

const WHAT: &str = "run";
const PREFIX: usize = 10;
const TICKET: usize = 16;
const ALONE: u8 = 1;
const CHAINED: u8 = 2;

impl Stored for Run {
    fn encode(&self) -> Vec<u8> {
        let chained = self.tickets.iter().any(|ticket| ticket.follows);
        let total: u64 = self.tickets.iter().map(|ticket| u64::from(ticket.bytes)).sum();
        let mean = total.div_ceil(self.tickets.len().max(1) as u64).max(1) as u32;
        let mut bytes = Vec::with_capacity(160 + TICKET * self.tickets.len());
        bytes.extend([VERSION, u8::from(self.header.alone) * ALONE + u8::from(chained) * CHAINED]);
        bytes.extend(mean.to_le_bytes());
        bytes.resize(PREFIX, 0);
        let mut bytes = append(bytes, &self.header);
        let start = bytes.len() as u32;
        bytes[6..PREFIX].copy_from_slice(&start.to_le_bytes());
        for ticket in &self.tickets {
            let packed = u128::from(u8::from(ticket.follows) | ticket.priority.0 << 1)
                | u128::from(ticket.attempt & Ticket::MAX_ATTEMPT) << 8
                | u128::from(ticket.payload) << 32
                | u128::from(ticket.slot) << 48
                | u128::from(ticket.start) << 64
                | u128::from(ticket.bytes) << 96;
            bytes.extend_from_slice(&packed.to_le_bytes());
        }
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Self, Error> {
        const DAMAGED: Error = Error::Damaged { what: WHAT };
        let mut rest = body(bytes, WHAT)?.get(PREFIX - 1..).ok_or(DAMAGED)?;
        let header: RunHeader = take(&mut rest, WHAT)?;
        let (packed, []) = rest.as_chunks::<TICKET>() else { return Err(DAMAGED) };
        let unpack = |bytes: &[u8; TICKET]| {
            let packed = u128::from_le_bytes(*bytes);
            Ticket {
                follows: packed & 1 == 1,
                priority: Priority(packed as u8 >> 1),
                attempt: (packed >> 8) as u32 & Ticket::MAX_ATTEMPT,
                payload: (packed >> 32) as u16,
                slot: (packed >> 48) as u16,
                start: (packed >> 64) as u32,
                bytes: (packed >> 96) as u32,
            }
        };
        let tickets: Vec<_> = packed.iter().map(unpack).collect();
        let is_sound = |ticket: &Ticket| {
            usize::from(ticket.payload) < header.payloads.len()
                && ticket.priority.index() < header.levels.len()
                && ticket.bytes > 0
                && ticket.start.checked_add(ticket.bytes).is_some()
        };
        tickets.iter().all(is_sound).then_some(Self { header, tickets }).ok_or(DAMAGED)
    }
}
