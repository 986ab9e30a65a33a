-- Looks for words in some of a long session's messages. ARGV has the index of the first message, and then the words.
-- Returns JSON: the messages' masks, and the index to go on from.
local session, order = unpack(KEYS)
local index, words = tonumber(ARGV[1]), {unpack(ARGV, 2)}
local MESSAGES = 2000

local masks, read = {}, 0
for _, id in ipairs(redis.call('LRANGE', order, index, index + MESSAGES - 1)) do
  local text = redis.call('HGET', session, 'w:' .. id) or ''
  masks[id], index, read = mask_of(text, words), index + 1, read + #text * #words
  if read >= SCANNED_BYTES then
    break
  end
end
return cjson.encode({masks, index})
