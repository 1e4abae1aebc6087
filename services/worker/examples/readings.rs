//! Handling many messages in one call, with a custom decoder and state that the calls share.
//!
//! `cargo run --example readings [QUEUE]`, and produce `21.5C` with a sensor's name as the key.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;

use offramp_worker::{Config, Decode, Failure, Key, Worker};
use tokio::sync::Mutex;

struct Celsius(f64);

impl Decode for Celsius {
    fn decode(bytes: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let number = str::from_utf8(bytes)?.strip_suffix('C').ok_or("the unit must be C")?;
        Ok(Self(number.parse()?))
    }
}

#[tokio::main]
async fn main() -> Result<(), offramp_worker::Error> {
    let queue = std::env::args().nth(1).unwrap_or("readings".into());
    let latest = Arc::new(Mutex::new(BTreeMap::new()));
    let table = latest.clone();
    let save = async move |readings: Vec<(Key<String>, Celsius)>| {
        println!("saving {}", readings.len());
        let rows = readings.into_iter().map(|(Key(sensor), Celsius(degrees))| (sensor, degrees));
        table.lock().await.extend(rows);
        Ok::<_, Failure>(())
    };
    Worker::new(&Config::load()?, &queue)?.run_batches(100, save, tokio::signal::ctrl_c()).await?;
    println!("{:?}", latest.lock().await);
    Ok(())
}
