BEGIN TRANSACTION;
CREATE TABLE events (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, seq INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (session, seq)
) WITHOUT ROWID;
INSERT INTO "events" VALUES(1,5,'[5,"0c4f20294333",{"type":"turn.done","turn":"3d45730f","message":{"id":"p0aCa5KvrW1H","parent":"NqjWlKzeVmI6","turn":"3d45730f","role":"assistant","content":"Flamingos 🦩","reason":"stop","usage":{"prompt_tokens":259,"cached_tokens":0,"completion_tokens":15,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":40.42,"total_ms":82.4}}},null]');
INSERT INTO "events" VALUES(1,6,'[6,"0c4f20294333",{"type":"turn.started","turn":"433d9aa7","messages":[{"id":"-lwQQlmtZ2XM","parent":"p0aCa5KvrW1H","turn":"433d9aa7","role":"user","content":"say 日本語の鳥"},{"id":"b0gQPNIIFnQT","parent":"-lwQQlmtZ2XM","turn":"433d9aa7","role":"assistant","content":"","reason":null}]},null]');
INSERT INTO "events" VALUES(1,7,'[7,"0c4f20294333",{"type":"delta","turn":"433d9aa7","text":"日"},{"tokens":[166,249,102],"first_token_ms":12.61}]');
INSERT INTO "events" VALUES(1,8,'[8,"0c4f20294333",{"type":"delta","turn":"433d9aa7","text":"本語の"},{"tokens":[166,254,109,168,107,256,163,227,110,169,115]}]');
INSERT INTO "events" VALUES(1,9,'[9,"0c4f20294333",{"type":"delta","turn":"433d9aa7","text":"鳥"},{"tokens":[102,3]}]');
INSERT INTO "events" VALUES(1,10,'[10,"0c4f20294333",{"type":"turn.done","turn":"433d9aa7","message":{"id":"b0gQPNIIFnQT","parent":"-lwQQlmtZ2XM","turn":"433d9aa7","role":"assistant","content":"日本語の鳥","reason":"stop","usage":{"prompt_tokens":313,"cached_tokens":273,"completion_tokens":16,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":12.61,"total_ms":59.43}}},null]');
INSERT INTO "events" VALUES(1,11,'[11,"0c4f20294333",{"type":"turn.started","turn":"ba517650","messages":[{"id":"Srh4NxbI_Ugz","parent":"p0aCa5KvrW1H","turn":"ba517650","role":"user","content":"say Héron"},{"id":"4Ijk_YdfLFJg","parent":"Srh4NxbI_Ugz","turn":"ba517650","role":"assistant","content":"","reason":null}]},null]');
INSERT INTO "events" VALUES(1,12,'[12,"0c4f20294333",{"type":"delta","turn":"ba517650","text":"H"},{"tokens":[43],"first_token_ms":9.95}]');
INSERT INTO "events" VALUES(1,13,'[13,"0c4f20294333",{"type":"delta","turn":"ba517650","text":"éron"},{"tokens":[131,106,85,82,81,3]}]');
INSERT INTO "events" VALUES(1,14,'[14,"0c4f20294333",{"type":"turn.done","turn":"ba517650","message":{"id":"4Ijk_YdfLFJg","parent":"Srh4NxbI_Ugz","turn":"ba517650","role":"assistant","content":"Héron","reason":"stop","usage":{"prompt_tokens":304,"cached_tokens":285,"completion_tokens":7,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":9.95,"total_ms":30.88}}},null]');
INSERT INTO "events" VALUES(2,1,'[1,"2463b24b6034",{"type":"turn.started","turn":"020e41e5","messages":[{"id":"084zbGg_kPjz","parent":"root","turn":"020e41e5","role":"user","content":"say Penguins"},{"id":"D7hqOhEp3ieJ","parent":"084zbGg_kPjz","turn":"020e41e5","role":"assistant","content":"","reason":null}]},null]');
INSERT INTO "events" VALUES(2,2,'[2,"2463b24b6034",{"type":"delta","turn":"020e41e5","text":"P"},{"tokens":[51],"first_token_ms":9.11}]');
INSERT INTO "events" VALUES(2,3,'[3,"2463b24b6034",{"type":"delta","turn":"020e41e5","text":"enguins"},{"tokens":[72,81,74,88,76,81,86,3]}]');
INSERT INTO "events" VALUES(2,4,'[4,"2463b24b6034",{"type":"turn.done","turn":"020e41e5","message":{"id":"D7hqOhEp3ieJ","parent":"084zbGg_kPjz","turn":"020e41e5","role":"assistant","content":"Penguins","reason":"stop","usage":{"prompt_tokens":31,"cached_tokens":0,"completion_tokens":9,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":9.11,"total_ms":35.25}}},null]');
INSERT INTO "events" VALUES(3,1,'[1,"da7c41cbf225",{"type":"turn.started","turn":"8025f0ee","messages":[{"id":"hXkTPDVFUqOB","parent":"root","turn":"8025f0ee","role":"user","content":"go on"},{"id":"BmYFeRgKuAgr","parent":"hXkTPDVFUqOB","turn":"8025f0ee","role":"assistant","content":"","reason":null}]},null]');
INSERT INTO "events" VALUES(3,2,'[2,"da7c41cbf225",{"type":"delta","turn":"8025f0ee","text":"h"},{"tokens":[75],"first_token_ms":8.63}]');
INSERT INTO "events" VALUES(3,3,'[3,"da7c41cbf225",{"type":"delta","turn":"8025f0ee","text":"yqlsrwehse"},{"tokens":[92,84,79,86,85,90,72,75,86,72]}]');
INSERT INTO "events" VALUES(3,4,'[4,"da7c41cbf225",{"type":"delta","turn":"8025f0ee","text":"wvtfd gramhp"},{"tokens":[90,89,87,73,71,224,74,85,68,80,75,83]}]');
INSERT INTO "events" VALUES(3,5,'[5,"da7c41cbf225",{"type":"delta","turn":"8025f0ee","text":"dwbygjefbhs"},{"tokens":[71,90,69,92,74,77,72,73,69,75,86]}]');
INSERT INTO "events" VALUES(3,6,'[6,"da7c41cbf225",{"type":"delta","turn":"8025f0ee","text":"mbpx jmgtoww"},{"tokens":[80,69,83,91,224,77,80,74,87,82,90,90]}]');
CREATE TABLE messages (
    place INTEGER PRIMARY KEY, session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    id TEXT NOT NULL, body TEXT NOT NULL,
    UNIQUE (session, id)
);
INSERT INTO "messages" VALUES(1,1,'KNc-rqJw1gjd','{"id":"KNc-rqJw1gjd","parent":"root","turn":"3d45730f","role":"system","content":"Be brief.","options":{"tools":[{"type":"function","function":{"name":"weather"}}]}}');
INSERT INTO "messages" VALUES(2,1,'NqjWlKzeVmI6','{"id":"NqjWlKzeVmI6","parent":"KNc-rqJw1gjd","turn":"3d45730f","role":"user","content":"say Flamingos 🦩"}');
INSERT INTO "messages" VALUES(3,1,'p0aCa5KvrW1H','{"id":"p0aCa5KvrW1H","parent":"NqjWlKzeVmI6","turn":"3d45730f","role":"assistant","content":"Flamingos 🦩","reason":"stop","usage":{"prompt_tokens":259,"cached_tokens":0,"completion_tokens":15,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":40.42,"total_ms":82.4}}');
INSERT INTO "messages" VALUES(4,1,'-lwQQlmtZ2XM','{"id":"-lwQQlmtZ2XM","parent":"p0aCa5KvrW1H","turn":"433d9aa7","role":"user","content":"say 日本語の鳥"}');
INSERT INTO "messages" VALUES(5,1,'b0gQPNIIFnQT','{"id":"b0gQPNIIFnQT","parent":"-lwQQlmtZ2XM","turn":"433d9aa7","role":"assistant","content":"日本語の鳥","reason":"stop","usage":{"prompt_tokens":313,"cached_tokens":273,"completion_tokens":16,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":12.61,"total_ms":59.43}}');
INSERT INTO "messages" VALUES(6,1,'Srh4NxbI_Ugz','{"id":"Srh4NxbI_Ugz","parent":"p0aCa5KvrW1H","turn":"ba517650","role":"user","content":"say Héron"}');
INSERT INTO "messages" VALUES(7,1,'4Ijk_YdfLFJg','{"id":"4Ijk_YdfLFJg","parent":"Srh4NxbI_Ugz","turn":"ba517650","role":"assistant","content":"Héron","reason":"stop","usage":{"prompt_tokens":304,"cached_tokens":285,"completion_tokens":7,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":9.95,"total_ms":30.88}}');
INSERT INTO "messages" VALUES(8,2,'084zbGg_kPjz','{"id":"084zbGg_kPjz","parent":"root","turn":"020e41e5","role":"user","content":"say Penguins"}');
INSERT INTO "messages" VALUES(9,2,'D7hqOhEp3ieJ','{"id":"D7hqOhEp3ieJ","parent":"084zbGg_kPjz","turn":"020e41e5","role":"assistant","content":"Penguins","reason":"stop","usage":{"prompt_tokens":31,"cached_tokens":0,"completion_tokens":9,"proposed_tokens":0,"accepted_tokens":0},"timing":{"first_token_ms":9.11,"total_ms":35.25}}');
INSERT INTO "messages" VALUES(10,3,'hXkTPDVFUqOB','{"id":"hXkTPDVFUqOB","parent":"root","turn":"8025f0ee","role":"user","content":"go on"}');
INSERT INTO "messages" VALUES(11,3,'BmYFeRgKuAgr','{"id":"BmYFeRgKuAgr","parent":"hXkTPDVFUqOB","turn":"8025f0ee","role":"assistant","content":"","reason":null}');
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY, owner TEXT NOT NULL, id TEXT NOT NULL, writer TEXT NOT NULL,
    title TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL, meta TEXT NOT NULL,
    UNIQUE (owner, id)
);
INSERT INTO "sessions" VALUES(1,'ann','birds','0c4f20294333','Wading',1.79860892439597773546e+09,1.79860892457470536234e+09,'{"model":"HuggingFaceTB/SmolLM2-360M-Instruct","created":1798608924.3959777,"updated":1798608924.5747054,"head":"4Ijk_YdfLFJg","size":1136,"usage":{"prompt_tokens":876,"cached_tokens":558,"completion_tokens":38,"proposed_tokens":0,"accepted_tokens":0},"cache":{"host":"server","device":"cpu"},"running":null}');
INSERT INTO "sessions" VALUES(2,'bob','birds','2463b24b6034','say Penguins',1.79860892463638806339e+09,1.79860892467169499395e+09,'{"model":"HuggingFaceTB/SmolLM2-360M-Instruct","created":1798608924.636388,"updated":1798608924.671695,"head":"D7hqOhEp3ieJ","size":303,"usage":{"prompt_tokens":31,"cached_tokens":0,"completion_tokens":9,"proposed_tokens":0,"accepted_tokens":0},"cache":{"host":"server","device":"cpu"},"running":null}');
INSERT INTO "sessions" VALUES(3,'ann','running','da7c41cbf225','go on',1.79860892468033099168e+09,1.79860892468084335323e+09,'{"model":"HuggingFaceTB/SmolLM2-360M-Instruct","created":1798608924.680331,"updated":1798608924.6808434,"head":"BmYFeRgKuAgr","size":288,"usage":{},"cache":null,"running":{"options":{"max_tokens":200,"temperature":0.0,"seed":8469229906690442803,"draft_tokens":15},"date":"2026-12-30","model":"parrot","prompt":"b2794cc7cc0f5f6acdbeb7f1","prompt_tokens":24,"opening_length":0,"dropped":0,"started":1798608924.680331,"reply":true,"recovered_at":null,"tried_alone":false,"cancelled":false}}');
CREATE TABLE turns (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (session, key)
) WITHOUT ROWID;
INSERT INTO "turns" VALUES(1,'3d45730f','d62a4b4694a8610573fd80d9 p0aCa5KvrW1H');
INSERT INTO "turns" VALUES(1,'433d9aa7','5ce765d5767a3271b0fa7a0c b0gQPNIIFnQT');
INSERT INTO "turns" VALUES(1,'ba517650','a690774d2574fdf6bbd0328e 4Ijk_YdfLFJg');
INSERT INTO "turns" VALUES(2,'020e41e5','e1c188a18dffcc277855e4d5 D7hqOhEp3ieJ');
INSERT INTO "turns" VALUES(3,'8025f0ee','7c97745f6b004d6bd4fc40ec BmYFeRgKuAgr');
CREATE INDEX sessions_by_owner ON sessions (owner, updated, id);
CREATE INDEX sessions_by_age ON sessions (updated);
COMMIT;
PRAGMA user_version = 1;
