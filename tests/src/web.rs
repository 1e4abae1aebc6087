//! HTTP to a server on loopback, with exactly the headers that a test gives.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::wait;

pub struct WebAnswer {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub head: String,
    pub body: String,
}

impl WebAnswer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {}", self.body))
    }
}

/// `request` is such as `GET /healthz`. `None` while nothing listens on the port.
pub fn web(port: u16, request: &str, headers: &[(&str, &str)], body: &str) -> Option<WebAnswer> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream.set_read_timeout(Some(2 * wait::patience())).unwrap();
    let (host, length) = (format!("127.0.0.1:{port}"), body.len().to_string());
    let usual = [("Host", &*host), ("Content-Length", &*length)];
    let usual = usual.iter().filter(|(name, _)| headers.iter().all(|(given, _)| given != name));
    let lines = usual.chain(headers).map(|(name, value)| format!("{name}: {value}\r\n"));
    let message = format!("{request} HTTP/1.1\r\n{}\r\n{body}", String::from_iter(lines));
    stream.write_all(message.as_bytes()).ok()?;

    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|&read| read > 0)?;
    }
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length:"))?;
    let mut body = String::new();
    reader.take(length.trim().parse().ok()?).read_to_string(&mut body).ok()?;
    Some(WebAnswer { status: head[9..12].parse().ok()?, head, body })
}
