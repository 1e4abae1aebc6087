//! What the demo produces, and when. Each step waits for the effect of the previous one, so the
//! demo also works on a slow machine.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use offramp_admin::count;
use offramp_config::Config;
use offramp_kafka::{Confirmation, Outgoing, Producer};
use offramp_protocol::status::QueueStatus;
use tokio::sync::watch;
use tokio::time::sleep;

use super::mail::{Mail, MailKind, NOISY_SHOP, QUIET_SHOPS};
use super::mailer::Mailer;
use super::printer::{DemoPrinter, EventTag};
use super::{PARTITIONS, QUEUE};

const RECEIPTS_PER_SECOND: u32 = 20;
const BURSTS: [u64; 3] = [3000, 4500, 1500];
const DELAY: &str = "3s";

struct Workload<'a> {
    producer: Producer,
    mailer: &'a Mailer,
    printer: &'a DemoPrinter,
}

/// Repeats the workload until producing fails.
pub async fn run(
    config: &Config,
    mailer: &Mailer,
    printer: &DemoPrinter,
    mut status: watch::Receiver<QueueStatus>,
) -> anyhow::Result<()> {
    let workload = Workload { producer: Producer::new(&config.kafka)?, mailer, printer };
    for burst in BURSTS.into_iter().cycle() {
        printer.heading("\nOne message's trouble holds up no other");
        printer.event(
            EventTag::Produce,
            format!("{RECEIPTS_PER_SECOND} receipts a second from now on"),
        );
        tokio::select! {
            failure = workload.steady_load() => return failure,
            result = async {
                workload.failures_and_delay().await?;
                workload.burst(burst, &mut status).await
            } => result?,
        }
        printer.heading("\nWith nothing to do, the workers go");
        printer.event(EventTag::Produce, "no more receipts");
        // The wait is limited, because a user may keep the queue busy from the dashboard, or run a
        // worker of their own.
        let idle = status.wait_for(|status| status.workers == 0);
        let _ = tokio::time::timeout(Duration::from_secs(30), idle).await;
        sleep(Duration::from_secs(2)).await;
    }
    Ok(())
}

impl Workload<'_> {
    async fn steady_load(&self) -> anyhow::Result<()> {
        let mut tick = tokio::time::interval(Duration::from_secs(1) / RECEIPTS_PER_SECOND);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for number in 0_u64.. {
            tick.tick().await;
            let headers = [("shop", QUIET_SHOPS[number as usize % QUIET_SHOPS.len()])];
            self.produce(MailKind::Receipt, &address(number), number, &headers).await?.await?;
        }
        Ok(())
    }

    async fn failures_and_delay(&self) -> anyhow::Result<()> {
        self.mailer.await_sent(self.mailer.sent() + 1).await;
        self.produce(MailKind::Invoice, "locked@example.com", 0, &[]).await?.await?;
        self.produce(MailKind::Welcome, "nobody", 1, &[]).await?.await?;
        self.produce(MailKind::Reminder, &address(2), 2, &[("offramp-delay", DELAY)])
            .await?
            .await?;
        let text = format!("an invoice, a bad address, and a reminder with a delay of {DELAY}");
        self.printer.event(EventTag::Produce, text);
        sleep(Duration::from_millis(3500)).await;
        Ok(())
    }

    async fn burst(
        &self,
        size: u64,
        status: &mut watch::Receiver<QueueStatus>,
    ) -> anyhow::Result<()> {
        self.printer.heading("\nOne shop's burst brings more workers, and holds up no one else");
        let sent = self.mailer.sent();
        let mut confirmations = Vec::new();
        for number in 0..size {
            let headers = [("priority", "low"), ("shop", NOISY_SHOP)];
            confirmations.push(
                self.produce(MailKind::Newsletter, &address(number), number, &headers).await?,
            );
        }
        for confirmation in confirmations {
            confirmation.await?;
        }
        self.mailer.newsletters_produced.fetch_add(size, Relaxed);
        let text = format!("{} newsletters of the tenant {NOISY_SHOP}, priority low", count(size));
        self.printer.event(EventTag::Produce, text);

        for (number, after) in [(0, size / 30), (1, size / 3)] {
            self.mailer.await_sent(sent + after).await;
            let backlog = in_kafka(&status.borrow()).filter(|&backlog| backlog > 0);
            let behind = backlog.map(|backlog| format!(", behind {} in Kafka", count(backlog)));
            let text = format!("a password reset, priority high{}", behind.unwrap_or_default());
            self.printer.event(EventTag::Produce, text);
            let headers = [("priority", "high")];
            self.produce(MailKind::PasswordReset, &address(number), number, &headers)
                .await?
                .await?;

            self.mailer.await_sent(sent + after + size / 10).await;
            let shop = QUIET_SHOPS[number as usize];
            let text = format!("a newsletter of the tenant {shop}, also priority low");
            self.printer.event(EventTag::Produce, text);
            let headers = [("priority", "low"), ("shop", shop)];
            self.produce(MailKind::Newsletter, &address(number), number, &headers).await?.await?;
        }
        self.mailer.await_sent(sent + size).await;
        let few = u64::from(RECEIPTS_PER_SECOND);
        status.wait_for(|status| in_kafka(status).is_some_and(|n| n + status.ready < few)).await?;
        Ok(())
    }

    async fn produce(
        &self,
        kind: MailKind,
        to: &str,
        number: u64,
        headers: &[(&str, &str)],
    ) -> anyhow::Result<Confirmation> {
        let value = serde_json::to_vec(&Mail::new(kind, to))?;
        let headers: Vec<_> =
            headers.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))).collect();
        let record = Outgoing {
            topic: QUEUE,
            partition: Some((number % PARTITIONS as u64) as i32),
            key: None,
            value: Some(&value),
            headers: &headers,
        };
        Ok(self.producer.enqueue(record).await?)
    }
}

fn address(number: u64) -> String {
    format!("user{number}@example.com")
}

/// How many messages wait their turn in Kafka, if that is known.
fn in_kafka(status: &QueueStatus) -> Option<u64> {
    status.unread.map(|unread| unread + status.set_aside_runnable())
}
