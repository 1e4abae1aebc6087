//! Offramp's committer: the group's offsets and dead letters.
