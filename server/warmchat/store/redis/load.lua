-- Reads a session at one moment, but for its messages, which can be large. Of those, it returns the order and the
-- newest, which is the only one that a running turn changes. Unlike MULTI, it works when Redis is out of memory.
-- Long lists are returned as JSON, which the client parses much faster than Redis's own arrays.
local session, events, messages, order, turns = unpack(KEYS)
local title, meta, metadata, staged_from = unpack(redis.call('HMGET', session, 'title', 'meta', 'metadata', 'staged_from'))
if not meta then
  return false
end
local ids = staged_from == '0' and {} or redis.call('LRANGE', order, 0, (staged_from or 0) - 1)
local newest = #ids > 0 and redis.call('HGET', messages, ids[#ids])
local log = {}
for index, entry in ipairs(redis.call('XRANGE', events, '-', '+')) do
  log[index] = entry[2][2]
end
return {title, meta, cjson.encode(ids), newest, cjson.encode({redis.call('HGETALL', turns), log}), metadata}
