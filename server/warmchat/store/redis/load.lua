-- Reads a session at one moment, but for its messages, which can be large. Of those, it returns the order and the
-- newest, which is the only one that a running turn changes. Unlike MULTI, it works when Redis is out of memory.
local session, events, messages, order, turns = unpack(KEYS)
local held = redis.call('HMGET', session, 'title', 'meta', 'metadata')
if not held[2] then
  return false
end
local ids = redis.call('LRANGE', order, 0, -1)
local newest = #ids > 0 and redis.call('HGET', messages, ids[#ids])
return {held[1], held[2], ids, newest, redis.call('HGETALL', turns), redis.call('XRANGE', events, '-', '+'), held[3]}
