//! Tests of whole configurations. Variables are passed as an argument, so tests can run at once.

mod layers;
mod manual;
mod refusals;
mod secrets;
mod settings;
mod spellings;

use crate::file::File;
use crate::{Config, Error, Loader, Queue};

/// A queue `q`; what is appended starts on line 4, inside it.
const QUEUE: &str = "[queues.q]\ntopics = ['t']\nhandler = { type = 'noop' }\n";

fn load(loader: &Loader, text: Option<&str>, variables: &[(&str, &str)]) -> Result<Config, Error> {
    let file =
        text.map(|text| File::parse(Some("conf/offramp.toml".as_ref()), text)).transpose()?;
    loader.resolve(file, variables.iter().map(|&(k, v)| (k.to_owned(), v.to_owned())).collect())
}

#[track_caller]
fn config(text: &str, variables: &[(&str, &str)]) -> Config {
    load(&Loader::default(), Some(text), variables).unwrap()
}

#[track_caller]
fn queue(more: &str) -> Queue {
    Queue::clone(&config(&format!("{QUEUE}{more}"), &[]).queues["q"])
}

/// Every part must be in the error, and the password of these tests must not.
#[track_caller]
fn assert_refused(result: Result<impl std::fmt::Debug, Error>, parts: &[&str]) {
    let error = result.expect_err(parts[0]).to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error:?} lacks one of {parts:?}");
    assert!(!error.contains("hunter2"), "{error}");
}
