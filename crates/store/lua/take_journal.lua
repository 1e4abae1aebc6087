-- Take the entries that the prioritizer has added to the journal. If the reply is lost, so are they,
-- and the committer notices the gap.
--
-- KEYS   the journal (list)
-- ARGV   the round's token
-- Reply  time, 1 (taken) | 0 (the round is over, nothing written), the entries
local journal = key()
if call('HGET', OWNER, 'round') ~= arg() then return { micros, 0, {} } end
local count = call('LLEN', journal)
return { micros, 1, count > 0 and call('LPOP', journal, count) or {} }
