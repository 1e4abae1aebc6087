//! HTTP as an operator asks it.

use serde_json::Value;

use crate::command;

/// The body of a reply with a good status.
pub fn curl(arguments: &[&str]) -> Option<String> {
    let mut curl = command("curl");
    let output = curl.args(["-fsS", "--max-time", "20"]).args(arguments).output();
    let output = output.expect("curl is installed");
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

pub fn curl_json(arguments: &[&str]) -> Option<Value> {
    curl(arguments).map(|body| serde_json::from_str(&body).unwrap())
}
