//! Lines as people save them: any line ending, a byte-order mark, UTF-16 from PowerShell.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use anyhow::{Context, bail};

/// Gives each line that is not blank, with its number, without its ending. Apart from UTF-16,
/// which becomes UTF-8, the bytes are left as they are. It never waits for more than one line.
pub struct Lines<R> {
    input: R,
    limit_bytes: usize,
    number: u64,
    /// Known once the first byte is.
    encoding: Option<Encoding>,
    pending: VecDeque<Vec<u8>>,
}

#[derive(Clone, Copy)]
enum Encoding {
    Bytes,
    Utf16(fn([u8; 2]) -> u16),
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R, limit_bytes: usize) -> Self {
        Self { input, limit_bytes, number: 0, encoding: None, pending: VecDeque::new() }
    }

    pub fn next_line(&mut self) -> anyhow::Result<Option<(u64, Vec<u8>)>> {
        loop {
            self.number += 1;
            let number = self.number;
            let line = match self.pending.pop_front() {
                Some(line) => Some(line),
                None => self.read().with_context(|| format!("cannot read line {number}"))?,
            };
            let Some(line) = line else { return Ok(None) };
            if line.len() > self.limit_bytes {
                let limit = self.limit_bytes >> 20;
                bail!("line {number} is longer than the limit of {limit} MiB; is the input lines?");
            }
            if !line.trim_ascii().is_empty() {
                return Ok(Some((number, line)));
            }
        }
    }

    fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        let encoding = match self.encoding {
            Some(encoding) => encoding,
            None => self.detect(&mut line)?,
        };
        self.encoding = Some(encoding);
        // Room for a byte-order mark, the ending and the byte that shows the excess.
        let most = self.limit_bytes + 6;
        match encoding {
            Encoding::Bytes => {
                _ = self.input.by_ref().take(most as u64).read_until(b'\n', &mut line)?
            }
            Encoding::Utf16(unit) => line = self.read_utf16(unit, most)?,
        }
        if line.is_empty() {
            return Ok(None);
        }
        // Files that were joined with `cat` have a mark at the start of each.
        if line.starts_with("\u{feff}".as_bytes()) {
            line.drain(..3);
        }
        let ended = line.pop_if(|last| *last == b'\n').is_some();
        if !ended && self.number == 1 && line.len() <= self.limit_bytes {
            // With no line feed anywhere, carriage returns are the line endings.
            self.pending = line.split(|&byte| byte == b'\r').map(<[u8]>::to_vec).collect();
            return Ok(self.pending.pop_front());
        }
        while line.pop_if(|last| *last == b'\r').is_some() {}
        Ok(Some(line))
    }

    /// What it had to take and was no mark goes to `line`.
    fn detect(&mut self, line: &mut Vec<u8>) -> io::Result<Encoding> {
        let Some(&first @ (0xff | 0xfe)) = self.input.fill_buf()?.first() else {
            return Ok(Encoding::Bytes);
        };
        self.input.consume(1);
        let unit = match (first, self.input.fill_buf()?.first()) {
            (0xff, Some(0xfe)) => u16::from_le_bytes,
            (0xfe, Some(0xff)) => u16::from_be_bytes,
            _ => {
                line.push(first);
                return Ok(Encoding::Bytes);
            }
        };
        self.input.consume(1);
        Ok(Encoding::Utf16(unit))
    }

    fn read_utf16(&mut self, unit: fn([u8; 2]) -> u16, most: usize) -> io::Result<Vec<u8>> {
        let mut units = Vec::new();
        while units.len() < most
            && units.last() != Some(&0x0a)
            && !self.input.fill_buf()?.is_empty()
        {
            let mut pair = [0; 2];
            self.input.read_exact(&mut pair)?;
            units.push(unit(pair));
        }
        String::from_utf16(&units).map(String::into_bytes).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(input: &[u8]) -> anyhow::Result<Vec<(u64, Vec<u8>)>> {
        let mut lines = Lines::new(input, 1 << 20);
        std::iter::from_fn(|| lines.next_line().transpose()).collect()
    }

    #[test]
    fn every_way_to_save_the_same_lines_gives_the_same_messages() {
        let windows = "\u{feff} é\r\n\r\nb \r\n";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
        let texts = [" é\n\nb \n", " é\n \nb ", " é\r\rb \r", " é\n\n\u{feff}b \n\n", windows];
        let texts = texts.map(|text| text.as_bytes().to_vec());
        for input in texts.into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
            assert_eq!(read(&input).unwrap(), [(1, " é".into()), (3, "b ".into())], "{input:?}");
        }
    }

    #[test]
    fn other_bytes_pass_unchanged() {
        assert_eq!(read(b"\xff\x00a\rb\n").unwrap(), [(1, b"\xff\x00a\rb".to_vec())]);
    }

    #[test]
    fn a_line_past_the_limit_is_refused_without_reading_it_all() {
        let longest = [&[b'x'; 1 << 20][..], b"\r\n"].concat();
        assert_eq!(read(&longest).unwrap()[0].1.len(), 1 << 20);
        let endless = io::BufReader::new(io::repeat(b'x'));
        let error = Lines::new(endless, 1 << 20).next_line().unwrap_err().to_string();
        assert!(error.starts_with("line 1 is longer than the limit of 1 MiB"), "{error}");
    }
}
