//! The tenants of a list of messages. Each name is kept once, and all of them in one allocation.

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

/// Names by their place, which counts from zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TenantNames {
    /// All names, back to back.
    pub text: String,
    /// Where in `text` each name ends.
    pub ends: Vec<u32>,
}

impl TenantNames {
    #[inline]
    pub fn get(&self, place: usize) -> Option<&str> {
        let end = *self.ends.get(place)?;
        let start = place.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.text.get(start as usize..end as usize)
    }

    /// Adds a name, and returns its place.
    #[inline]
    pub fn push(&mut self, name: &str) -> u32 {
        self.text.push_str(name);
        self.ends.push(self.text.len() as u32);
        self.ends.len() as u32 - 1
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.ends.len()).map(|place| self.get(place).unwrap_or_default())
    }
}

/// The tenant of each entry of a list. It is empty for a queue without tenants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TenantColumn {
    pub names: TenantNames,
    /// For each entry, one more than the place of its tenant's name, or [`Self::OF_ITS_KEY`].
    pub places: Vec<u32>,
}

impl TenantColumn {
    /// A tombstone has no value to name its tenant. It takes that of its key's previous message.
    pub const OF_ITS_KEY: u32 = 0;

    /// The tenant of the entry at this position, or `None` for [`Self::OF_ITS_KEY`].
    pub fn get(&self, position: usize) -> Option<&str> {
        match self.places.get(position) {
            Some(&Self::OF_ITS_KEY) => None,
            Some(&place) => self.names.get(place as usize - 1).or(Some("")),
            None => Some(""),
        }
    }

    /// About how many bytes it takes in Redis.
    pub fn stored_bytes(&self) -> u64 {
        let place_bytes = 1 + usize::from(self.names.ends.len() > 127);
        (self.names.text.len() + 2 * self.names.ends.len() + place_bytes * self.places.len()) as u64
    }
}

impl<'a> FromIterator<Option<&'a str>> for TenantColumn {
    fn from_iter<I: IntoIterator<Item = Option<&'a str>>>(tenants: I) -> Self {
        let mut builder = TenantColumnBuilder::default();
        tenants.into_iter().for_each(|tenant| builder.push(tenant));
        builder.take()
    }
}

#[derive(Debug, Default)]
pub struct TenantColumnBuilder {
    column: TenantColumn,
    /// The place of each name, by its hash. A name whose hash is taken is kept a second time.
    known: HashMap<u64, u32>,
}

impl TenantColumnBuilder {
    /// Adds the next entry's tenant. See [`TenantColumn::get`] for `None`.
    #[inline]
    pub fn push(&mut self, tenant: Option<&str>) {
        let TenantColumn { names, places } = &mut self.column;
        let Some(name) = tenant else { return places.push(TenantColumn::OF_ITS_KEY) };
        let place = self.known.entry(xxh3_64(name.as_bytes())).or_insert(u32::MAX);
        if names.get(*place as usize) != Some(name) {
            *place = names.push(name);
        }
        places.push(*place + 1);
    }

    /// Returns the column, and starts on the next.
    pub fn take(&mut self) -> TenantColumn {
        self.known.clear();
        std::mem::take(&mut self.column)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_keeps_each_name_once() {
        let tenants = [Some("é"), Some(""), None, Some("acme"), Some("é"), Some("Acme")];
        let column = TenantColumn::from_iter(tenants);
        assert_eq!([0, 1, 2, 3, 4, 5].map(|position| column.get(position)), tenants);
        assert_eq!(column.names.text, "éacmeAcme");
        assert_eq!(TenantColumn::default().get(7), Some(""));
    }
}
