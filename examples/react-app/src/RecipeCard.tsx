import { Ask } from "./Ask";
import { graphql } from "./gql";
import type { RecipeSubscription } from "./gql/graphql";
import { useAnswer } from "./useAnswer";

// The model writes these fields and no others. Delete one, and the card is done sooner.
const Recipe = graphql(`
  subscription Recipe($dish: String!, $key: ID!) {
    chunk: recipe(dish: $dish, key: $key) {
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

const latest = (chunk: RecipeSubscription["chunk"]) => chunk.value;

export function RecipeCard() {
  const { input, value: recipe, ...answer } = useAnswer("recipe", Recipe, latest);
  return (
    <section aria-label="Recipe">
      <Ask
        label="What shall we cook?"
        action="Write"
        maxLength={100}
        writing={answer.writing}
        onAsk={(dish) => answer.ask({ dish })}
        onStop={answer.stop}
      />
      {answer.error && <p role="alert">{answer.error}</p>}
      {!input && <p className="note">Try “strawberry pancakes”, and reload while it writes.</p>}
      {(answer.writing || recipe) && (
        <article aria-busy={answer.writing}>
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
          {!answer.writing && answer.finishReason !== "STOP" && (
            <p className="note">This recipe is not finished.</p>
          )}
        </article>
      )}
    </section>
  );
}
