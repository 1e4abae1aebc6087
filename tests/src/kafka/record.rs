use std::ffi::CStr;
use std::{ptr, slice};

use rdkafka::message::{BorrowedMessage, OwnedHeaders};
use rdkafka::{Message, bindings};

/// A Kafka record, to write or as read. Everything is bytes, and null differs from empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub timestamp_ms: Option<i64>,
}

impl Record {
    pub fn new(value: impl AsRef<[u8]>) -> Self {
        Self { value: Some(value.as_ref().to_vec()), ..Self::default() }
    }

    /// A record whose value is a number, by which tests tell messages apart.
    pub fn numbered(number: u64) -> Self {
        Self::new(number.to_string())
    }

    /// Fills the value up with spaces.
    pub fn padded(mut self, bytes: usize) -> Self {
        self.value.get_or_insert_default().resize(bytes, b' ');
        self
    }

    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(key.as_ref().to_vec()), ..self }
    }

    pub fn partition(self, partition: i32) -> Self {
        Self { partition: Some(partition), ..self }
    }

    pub fn timestamp_ms(self, timestamp_ms: i64) -> Self {
        Self { timestamp_ms: Some(timestamp_ms), ..self }
    }

    pub fn header(mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        self.headers.push((name.as_ref().to_vec(), Some(value.as_ref().to_vec())));
        self
    }

    pub fn null_header(mut self, name: impl AsRef<[u8]>) -> Self {
        self.headers.push((name.as_ref().to_vec(), None));
        self
    }

    pub fn priority(self, level: &str) -> Self {
        self.header("priority", level)
    }

    /// The number of a [`numbered`](Self::numbered) record.
    #[track_caller]
    pub fn number(&self) -> u64 {
        crate::call::parse_number(self.value.as_deref().unwrap_or_default())
    }

    /// The last header of this name, which must be there.
    #[track_caller]
    pub fn header_text(&self, name: &str) -> String {
        let header = self.headers.iter().rfind(|header| header.0 == name.as_bytes());
        let (_, value) = header.unwrap_or_else(|| panic!("the record has no header {name}"));
        String::from_utf8_lossy(value.as_deref().unwrap_or_default()).into_owned()
    }

    pub(super) fn from_message(message: &BorrowedMessage<'_>) -> Self {
        Self {
            key: message.key().map(<[u8]>::to_vec),
            value: message.payload().map(<[u8]>::to_vec),
            headers: raw_headers(message),
            partition: Some(message.partition()),
            offset: Some(message.offset()),
            timestamp_ms: message.timestamp().to_millis(),
        }
    }

    #[expect(unsafe_code, reason = "rdkafka's own API takes only UTF-8 names")]
    pub(super) fn native_headers(&self) -> Option<OwnedHeaders> {
        if self.headers.is_empty() {
            return None;
        }
        let headers = OwnedHeaders::new();
        for (name, value) in &self.headers {
            let (bytes, len) = value.as_ref().map_or((ptr::null(), 0), |v| (v.as_ptr(), v.len()));
            // SAFETY: a `&BorrowedHeaders` is the address of the native list, which `headers` owns
            // alone. librdkafka copies both buffers, of the lengths given.
            unsafe {
                bindings::rd_kafka_header_add(
                    ptr::from_ref(headers.as_borrowed()).cast_mut().cast(),
                    name.as_ptr().cast(),
                    name.len() as isize,
                    bytes.cast(),
                    len as isize,
                );
            }
        }
        Some(headers)
    }
}

#[expect(unsafe_code, reason = "rdkafka's own API panics on a name that is not UTF-8")]
fn raw_headers(message: &BorrowedMessage<'_>) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
    const OK: bindings::rd_kafka_resp_err_t =
        bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;
    let mut headers = Vec::new();
    let (mut list, mut name, mut value, mut len) = (ptr::null_mut(), ptr::null(), ptr::null(), 0);
    // SAFETY: the list and its buffers live as long as `message`. After a call that succeeded,
    // `name` ends in a NUL, and `value` is null or `len` bytes long.
    unsafe {
        if bindings::rd_kafka_message_headers(message.ptr(), &mut list) != OK {
            return headers;
        }
        while bindings::rd_kafka_header_get_all(
            list,
            headers.len(),
            &mut name,
            &mut value,
            &mut len,
        ) == OK
        {
            let value = (!value.is_null()).then(|| slice::from_raw_parts(value.cast::<u8>(), len));
            headers.push((CStr::from_ptr(name).to_bytes().to_vec(), value.map(<[u8]>::to_vec)));
        }
    }
    headers
}
