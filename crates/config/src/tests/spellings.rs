use std::time::Duration;

use serde::Deserialize;

use super::*;
use crate::setting::Setting;
use crate::sources::Sources;
use crate::{format_duration, parse_duration, units};

#[test]
fn durations() {
    for text in
        ["90m", "1h30m", "1.5h", "1h 30m", " 1 Hour, 30 mins ", "5_400s", "1H30M", "PT1H30M"]
    {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(5400)), "{text}");
    }
    for text in ["", "90", "5M", "1,5h", "1:30", "-1s", "1h30", "1mo", "1e9s", "9999999999999999d"]
    {
        assert!(parse_duration(text).is_err(), "{text}");
    }
    for text in ["0s", "250ms", "1m30s", "2d3h1ms"] {
        assert_eq!(format_duration(parse_duration(text).unwrap()), text);
    }
}

#[test]
fn sizes() {
    for text in ["128MiB", "128 MiB", "128mib", "128Mi", "0.125GiB", "134217728", "131_072 KiB"] {
        assert_eq!(units::size(text), Ok(128 << 20), "{text}");
    }
    assert_eq!(units::size("128MB"), Ok(128_000_000));
    for text in ["128", "128M", "1g", "1,024MB", "-1MB", "MiB", "12 apples"] {
        assert!(units::size(text).is_err(), "{text}");
    }
}

#[test]
fn rates() {
    for text in ["2/s", "2 / sec", "120/min", "120 per minute", "10/5s", "2 RPS", "7200/h"] {
        assert_eq!(units::rate(text), Ok(2.0), "{text}");
    }
    for text in ["2", "0/s", "2/0s", "2/", "1,000/s", "fast"] {
        assert!(units::rate(text).is_err(), "{text}");
    }
}

#[test]
fn booleans() {
    let sources = Sources::new(None).unwrap();
    let read = |value| bool::deserialize(Setting::root(&sources, value)).ok();
    assert_eq!(
        [true.into(), " False ".into(), "1".into()].map(read),
        [Some(true), Some(false), None]
    );
}

#[test]
fn a_file_means_the_same_however_it_is_saved() {
    let plain = "# é\n[queues.q]\ntopics = ['t']\nhandler.type = 'noop'\norder = 'key'\nmax_staged = '1MiB'\n";
    let typed =
        "[Queues.q]\nTOPICS = ' t '\nHandler.Type = 'NoOp'\norder = ' KEY '\nmax-staged = '1 mib'";
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let latin1 = plain.chars().map(|c| c as u8).collect();
    let texts = [typed, &windows, &plain.replace('\n', "\r")].map(|text| text.as_bytes().to_vec());

    let file = tempfile::NamedTempFile::new().unwrap();
    let expected = format!("{:?}", config(plain, &[]).queues);
    for bytes in texts.into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1])
    {
        std::fs::write(&file, &bytes).unwrap();
        let read = Loader::default().resolve(File::read(file.path()).unwrap(), Vec::new());
        assert_eq!(format!("{:?}", read.unwrap().queues), expected);
    }

    std::fs::write(&file, [QUEUE.as_bytes(), b"group = 'caf\xe9'"].concat()).unwrap();
    let read = Loader::default().resolve(File::read(file.path()).unwrap(), Vec::new());
    assert_refused(read, &["save it as UTF-8", "line 4"]);
}
