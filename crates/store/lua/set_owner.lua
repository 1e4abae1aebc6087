-- Record which deployment owns the queue. Safe to repeat, because the prelude runs this only while
-- the owner that the caller means to replace is still the stored one.
--
-- KEYS   the committer's lease; then what is deleted with the old owner's state
-- ARGV   origin, token, record, "update" | "keep" | "wipe", the last heartbeat that was seen or ""
-- Reply  time, 1 | 0 (the old owner is running, nothing written)
local lease_key = key()
local origin, token, record, mode, seen = arg(), arg(), arg(), arg(), arg()
if mode ~= 'update' then
  local has_beaten = seen ~= '' and (call('HGET', STATE, 'seen') or '0') ~= seen
  if has_beaten or call('EXISTS', lease_key) == 1 then
    return { micros, 0 }
  end
end
if mode == 'wipe' then
  call('DEL', STATE, unpack(KEYS, last_key + 1))
  wipe()
end
call('SET', ORIGIN, origin)
call('HSET', OWNER, 'token', token, 'record', record)
return { micros, 1 }
