-- Check the prioritizer's token, and revoke the claims of workers whose lease has expired. Their
-- sessions are deleted, so any outcomes that they report later are refused. Safe to repeat.
--
-- ARGV   token, lease in ms
-- Reply  time, 1 (go on) | 0 (reload, nothing written), how many claims were revoked,
--        1 if the committer has checked this state, each session and when it was last heard from
local token, lease = arg(), number()
if call('HGET', STATE, 'token') ~= token or not is_intact() then
  return { micros, 0, 0, 0, {} }
end
local may_revoke = note_alive(lease) <= now
local checked = call('HLEN', CURSORS) > 1 and is_checked(call('HGET', STATE, 'checked_on'))

local silent, heard, sessions = nil, {}, call('HGETALL', SESSIONS)
for i = 1, #sessions, 2 do
  local session, stored = sessions[i], sessions[i + 1]
  if session ~= '' then
    local _, expiry, heard_at = struct.unpack('<ddd', stored)
    table.insert(heard, session)
    table.insert(heard, heard_at)
    if may_revoke and expiry < now then
      silent = silent or {}
      silent[session] = true
      call('HDEL', SESSIONS, session)
    end
  end
end

local revoked = 0
for _, field in ipairs(silent and call('HKEYS', CLAIMS) or {}) do
  local id, session = string.match(field, '^c((%x+):.*)')
  if silent[session] then
    local run, reported = unpack(call('HMGET', CLAIMS, field, 'r' .. id))
    post_event('revoked', run, 'reported', reported or '')
    call('HDEL', CLAIMS, field, 'r' .. id)
    revoked = revoked + 1
  end
end
return { micros, 1, revoked, checked and 1 or 0, heard }
