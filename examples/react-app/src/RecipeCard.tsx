import { type AnswerOf, subscription } from "torchberry-client";
import { useAnswer } from "torchberry-client/react";
import { Ask } from "./Ask";
import { client } from "./client";
import { graphql } from "./gql";
import type { RecipeSubscription, RecipeSubscriptionVariables } from "./gql/graphql";

// The model writes these fields and no others. Delete one, and the card is done sooner.
const Recipe = graphql(`
  subscription Recipe($dish: String!, $key: ID!) {
    recipe(dish: $dish, key: $key) {
      value {
        title
        summary
        minutes
        difficulty
        ingredients
        steps
      }
      finishReason
    }
  }
`);

type Answer = AnswerOf<RecipeSubscription, RecipeSubscriptionVariables>;

export function RecipeCard() {
  const { answer, value: recipe, finishReason, error, live, ask, stop, retry } = useAnswer<Answer>(
    client,
    "recipe",
  );
  return (
    <section aria-label="Recipe">
      <Ask
        label="What shall we cook?"
        action="Write"
        maxLength={100}
        writing={live}
        onAsk={(dish) => ask(subscription(Recipe, { dish }))}
        onStop={stop}
      />
      {error && (
        <p role="alert">
          {error.message} <button onClick={retry}>Try again</button>
        </p>
      )}
      {!answer && <p className="note">Try “strawberry pancakes”, and reload while it writes.</p>}
      {(live || recipe) && (
        <article aria-busy={live}>
          <h2>{recipe?.title}</h2>
          <p>{recipe?.summary}</p>
          <p className="tags">
            <span>{recipe?.minutes && `${recipe.minutes} minutes`}</span>
            <span>{recipe?.difficulty?.toLowerCase()}</span>
          </p>
          <h3>Ingredients</h3>
          <ul>{recipe?.ingredients?.map((each, index) => <li key={index}>{each}</li>)}</ul>
          <h3>Steps</h3>
          <ol>{recipe?.steps?.map((each, index) => <li key={index}>{each}</li>)}</ol>
          {!live && finishReason !== "STOP" && (
            <p className="note">This recipe is not finished.</p>
          )}
        </article>
      )}
    </section>
  );
}
