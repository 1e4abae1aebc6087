//! Reads the fields of a record that name its priority and its tenant, and notes any that is
//! unreadable.

use std::borrow::Cow;

use offramp_config::Queue;
use offramp_core::{
    Label, MAX_TENANT_BYTES, Offset, Partition, Priority, PriorityRules, TenantColumnBuilder,
    Timestamp, UnreadableField, UnreadableFields,
};
use offramp_fields::{Field, Unreadable, header_text};
use offramp_protocol::Record;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Tenant<'r> {
    #[default]
    QueueHasNone,
    /// See [`offramp_core::TenantColumn::OF_ITS_KEY`].
    OfItsKey,
    Named(Cow<'r, str>),
}

impl Tenant<'_> {
    #[inline]
    pub fn name(&self) -> Option<&str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }

    #[inline]
    pub fn add_to(&self, column: &mut TenantColumnBuilder) {
        if !matches!(self, Self::QueueHasNone) {
            column.push(self.name());
        }
    }
}

/// What is wrong with a record's fields. The record runs all the same.
#[derive(Debug, Default)]
pub(crate) struct Faults {
    /// It asks for a priority that does not exist.
    pub unknown_priority: bool,
    /// The last of its fields that could not be read.
    pub unreadable: Option<Box<(FieldSetting, Unreadable)>>,
}

/// A setting that names a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FieldSetting {
    PriorityHeader,
    PriorityField,
    TenantField,
    Filter(Field),
}

impl Faults {
    /// A field that cannot be read counts as missing.
    #[inline]
    fn note<T>(&mut self, setting: FieldSetting, read: Result<Option<T>, Unreadable>) -> Option<T> {
        read.unwrap_or_else(|why| {
            self.unreadable = Some(Box::new((setting, why)));
            None
        })
    }
}

/// Counts a record with an unreadable field. Only the first of each request is put into words, since
/// every record of a topic may have one.
#[cold]
pub(crate) fn count_unreadable(
    found: &mut UnreadableFields,
    (setting, why): (FieldSetting, Unreadable),
    (partition, offset): (&Partition, Offset),
    (queue, read_at): (&Queue, Timestamp),
) {
    found.count += 1;
    found.example.get_or_insert_with(|| {
        let (setting, field) = match setting {
            FieldSetting::PriorityHeader => {
                ("priority.header", queue.rules.header.clone().map(Field::Header))
            }
            FieldSetting::PriorityField => ("priority.field", queue.priority_field.clone()),
            FieldSetting::Filter(field) => ("filter", Some(field)),
            FieldSetting::TenantField => {
                ("tenant.field", queue.tenant.as_ref().map(|tenancy| tenancy.field.clone()))
            }
        };
        let field = field.map(|field| field.to_string()).unwrap_or_default();
        let (setting, partition, reason) = (setting.to_owned(), partition.clone(), why.to_string());
        UnreadableField { setting, field, partition, offset, reason, read_at }
    });
}

/// `topic` is where the record was produced to, and `of_topic` that topic's priority.
#[inline]
pub(crate) fn priority(
    queue: &Queue,
    record: &Record<'_>,
    (topic, of_topic): (&str, Priority),
    faults: &mut Faults,
) -> Priority {
    let header = queue.rules.header.as_deref().and_then(|name| record.headers.get(name));
    let header = faults.note(FieldSetting::PriorityHeader, header.map(header_text).transpose());
    let field = || {
        faults.note(FieldSetting::PriorityField, queue.priority_field.as_ref()?.text(record, topic))
    };
    let Label { priority, unknown } = queue.rules.label(header.as_deref(), field, of_topic);
    faults.unknown_priority = unknown;
    priority
}

/// The priority that version 0.1.0 gave to a record. Its cursors list by priority what is unread, so
/// a record for which another is found now would be skipped or repeated. That version took a header
/// as plain text, and found JSON neither behind a registry's bytes nor in UTF-16.
pub(crate) fn priority_in_format_1(
    rules: &PriorityRules,
    record: &Record<'_>,
    (topic, of_topic): (&str, Priority),
) -> Priority {
    let header = rules.header.as_deref().and_then(|name| record.headers.get(name));
    let field = || {
        record.value.filter(|value| !matches!(value, [0 | 0xfe | 0xff, ..]))?;
        rules.field.as_ref()?.parse::<Field>().ok()?.text(record, topic).ok()?
    };
    rules.label(header.and_then(|name| str::from_utf8(name).ok()), field, of_topic).priority
}

/// A record whose field is missing or cannot be read belongs to the tenant with the empty name.
pub(crate) fn tenant<'r>(
    field: &Field,
    record: &Record<'r>,
    topic: &'r str,
    faults: &mut Faults,
) -> Tenant<'r> {
    if record.value.is_none() && record.key.is_some() && field.lies_in_value() {
        return Tenant::OfItsKey;
    }
    let name = field.text(record, topic).and_then(|name| match name {
        Some(name) if name.len() > MAX_TENANT_BYTES => {
            Err(Unreadable::TooLong { bytes: name.len(), limit: MAX_TENANT_BYTES })
        }
        name => Ok(name),
    });
    Tenant::Named(faults.note(FieldSetting::TenantField, name).unwrap_or_default())
}
