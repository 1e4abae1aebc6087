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

use super::mail::{Kind, Mail};
use super::mailer::Mailer;
use super::screen::{Screen, Tag};
use super::{PARTITIONS, QUEUE};

const RECEIPTS_PER_SECOND: u32 = 20;
const BURSTS: [u64; 3] = [3000, 4500, 1500];
const DELAY: &str = "3s";

struct Story<'a> {
    producer: Producer,
    mailer: &'a Mailer,
    screen: &'a Screen,
}

/// Repeats the workload until producing fails.
pub async fn tell(
    config: &Config,
    mailer: &Mailer,
    screen: &Screen,
    mut status: watch::Receiver<QueueStatus>,
) -> anyhow::Result<()> {
    let story = Story { producer: Producer::new(&config.kafka)?, mailer, screen };
    for burst in BURSTS.into_iter().cycle() {
        screen.heading("\nOne message's trouble holds up no other");
        screen.event(Tag::Produce, format!("{RECEIPTS_PER_SECOND} receipts a second from now on"));
        tokio::select! {
            failure = story.trickle() => return failure,
            result = async {
                story.troubles().await?;
                story.burst(burst, &mut status).await
            } => result?,
        }
        screen.heading("\nWith nothing to do, the workers go");
        screen.event(Tag::Produce, "no more receipts");
        // The wait is limited, because a user may keep the queue busy from the dashboard, or run a
        // worker of their own.
        let idle = status.wait_for(|status| status.workers == 0);
        let _ = tokio::time::timeout(Duration::from_secs(30), idle).await;
        sleep(Duration::from_secs(2)).await;
    }
    Ok(())
}

impl Story<'_> {
    async fn trickle(&self) -> anyhow::Result<()> {
        let mut tick = tokio::time::interval(Duration::from_secs(1) / RECEIPTS_PER_SECOND);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for number in 0_u64.. {
            tick.tick().await;
            self.produce(Kind::Receipt, &address(number), number, &[]).await?.await?;
        }
        Ok(())
    }

    async fn troubles(&self) -> anyhow::Result<()> {
        self.mailer.await_sent(self.mailer.sent() + 1).await;
        self.produce(Kind::Invoice, "locked@example.com", 0, &[]).await?.await?;
        self.produce(Kind::Welcome, "nobody", 1, &[]).await?.await?;
        self.produce(Kind::Reminder, &address(2), 2, &[("offramp-delay", DELAY)]).await?.await?;
        let text = format!("an invoice, a bad address, and a reminder with a delay of {DELAY}");
        self.screen.event(Tag::Produce, text);
        sleep(Duration::from_millis(3500)).await;
        Ok(())
    }

    async fn burst(
        &self,
        size: u64,
        status: &mut watch::Receiver<QueueStatus>,
    ) -> anyhow::Result<()> {
        self.screen.heading("\nA burst brings more workers, and urgent mail overtakes it");
        let sent = self.mailer.sent();
        let mut confirmations = Vec::new();
        for number in 0..size {
            let headers = [("priority", "low")];
            confirmations
                .push(self.produce(Kind::Newsletter, &address(number), number, &headers).await?);
        }
        for confirmation in confirmations {
            confirmation.await?;
        }
        self.mailer.newsletters_produced.fetch_add(size, Relaxed);
        self.screen.event(Tag::Produce, format!("{} newsletters, priority low", count(size)));

        for (number, after) in [(0, size / 30), (1, size / 3)] {
            self.mailer.await_sent(sent + after).await;
            let unread = status.borrow().unread.filter(|&unread| unread > 0);
            let behind = unread.map(|unread| format!(", behind {} unread", count(unread)));
            let text = format!("a password reset, priority high{}", behind.unwrap_or_default());
            self.screen.event(Tag::Produce, text);
            let headers = [("priority", "high")];
            self.produce(Kind::PasswordReset, &address(number), number, &headers).await?.await?;
        }
        self.mailer.await_sent(sent + size).await;
        let few = u64::from(RECEIPTS_PER_SECOND);
        status.wait_for(|status| status.unread.is_some_and(|n| n + status.ready < few)).await?;
        Ok(())
    }

    async fn produce(
        &self,
        kind: Kind,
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
